"""Parquet."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fairseq_ext.core.files import map_file
from fairseq_ext.readers.columns import ColumnName, RawTable, find_column, joined
from fairseq_ext.readers.streams import read_bytes


def read_parquet(path: Path, wanted: Sequence[ColumnName] | None) -> RawTable:
    """Return the wanted columns, in their own types."""
    from pyarrow.parquet import ParquetFile

    data = map_file(path).data
    if bytes(data[:4]) != b"PAR1":
        data = memoryview(b"".join(read_bytes(path)))
    try:
        file = ParquetFile(pa.BufferReader(data))
        names = file.schema_arrow.names
        found = {c: names[find_column(c, names, str(path))] for c in wanted or names}
        table = file.read(columns=list(dict.fromkeys(found.values())))
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(
            f"{path} is not a Parquet file, or is damaged ({error}). Copy or download "
            "it again"
        ) from None
    columns = {column: joined(table[name].chunks) for column, name in found.items()}
    return RawTable(columns, np.arange(1, len(table) + 1), unit="row")
