"""Files with one number a line."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.files import PathLike
from fairseq_ext.formats.lines import lines_array, read_blocks
from fairseq_ext.formats.numbers import CellError, Notation, narrow, refuse


def read_scalars(
    path: PathLike,
    dtype: np.dtype,
    *,
    encoding: str | None = None,
    decimal: str | None = None,
) -> np.ndarray:
    """Return each line's number. Blank lines may only come at the end."""
    blocks = [lines_array(block) for block in read_blocks(path, encoding=encoding)]
    cells = pa.concat_arrays(blocks or [pa.array([], pa.large_string())])
    blank = np.asarray(pc.binary_length(pc.utf8_trim_whitespace(cells))) == 0
    count = np.flatnonzero(~blank).max(initial=-1) + 1
    cells = cells[:count]
    try:
        refuse(cells, blank[:count], "the line is blank. Give every row a number")
        notation = Notation(decimal)
        notation.see(cells)
        return narrow(notation.parse(cells), dtype, cells)
    except CellError as error:
        raise ValueError(f"{path}, line {error.row + 1}: {error}") from None
