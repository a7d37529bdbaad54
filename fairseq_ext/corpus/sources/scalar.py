"""One number a line, as a source of rows."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.fingerprint import hash_array
from fairseq_ext.core.errors import printable_errors
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.lengths import NO_TENSOR, Lengths
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.lines import lines_array, read_blocks
from fairseq_ext.formats.numbers import (
    CellError,
    Notation,
    check_decimal,
    narrow,
    refuse,
)
from fairseq_ext.formats.origin import Origin, Places
from fairseq_ext.formats.streams import list_files
from fairseq_ext.samples.rows import Rows

_TYPES = {"int": "int32", "float": "float32", "int32": "int32", "float32": "float32"}


class Numbers(DatasetView):
    """A number, or a vector of them, for each row of some files."""

    own_traits = Traits()

    def __init__(self, values: np.ndarray, origin: Origin) -> None:
        self._values, self._origin = StoredArray(values), origin

    def __len__(self) -> int:
        return len(self._values.array)

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        return Rows.of(self._values.array.take(indices, axis=0))

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {NO_TENSOR: np.ones(len(indices), np.int64)}

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return self._origin.places(indices)

    def locate(self, index: int, epoch: int) -> str:
        return self._origin(index)

    def samples_key(self) -> str | None:
        return hash_array(self._values.array)


class ScalarDataset(Numbers):
    """One number for every line, as a tensor with no dimensions.

    Args:
        files: A path, a glob, or several; plain or compressed.
        dtype: ``int`` for int32, or ``float`` for float32.
        encoding: UTF-8 by default. A byte-order mark overrides it.
        decimal: ``"."`` or ``","``. Needed only where values like 1,234 leave it open.

    Example:
        >>> labels = ScalarDataset("train.label", int)  # doctest: +SKIP
    """

    @printable_errors()
    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        dtype: object = int,
        *,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> None:
        name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if name not in _TYPES:
            raise ValueError(
                f"dtype must be int (int32) or float (float32), not {dtype!r}. For "
                "other types, use RecordDataset"
            )
        check_decimal(decimal)
        paths, kind = list_files(files), np.dtype(_TYPES[name])
        parts = [_read_numbers(p, kind, encoding, decimal) for p in paths]
        super().__init__(np.concatenate(parts), Origin(paths, list(map(len, parts))))

    @property
    def files(self) -> list[Path]:
        return [Path(file) for file in self._origin.files]

    def checksum(self, epoch: int) -> str:
        return f"{len(self)}:{zlib.crc32(self._values.array.data):x}"


def _read_numbers(
    path: Path, dtype: np.dtype, encoding: str | None, decimal: str | None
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
