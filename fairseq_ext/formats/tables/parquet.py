"""Parquet."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from fairseq_ext.cache.entries import scratch_folder
from fairseq_ext.formats.streams import BLOCK_BYTES, read_bytes
from fairseq_ext.formats.tables.cell_types import is_list, large_type
from fairseq_ext.formats.tables.column_names import (
    ValuePath,
    cells_at,
    dotted_names,
    find_column,
    locate,
)
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.tables.reading import Batch, Batches, Reading

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

# A batch's size is estimated from the first rows, and later ones may be far larger.
_MAX_BATCH_ROWS = 1024
_MEASURED_ROWS = 16


def read_parquet(reading: Reading) -> Batches:
    """Yield the wanted columns, in their own types."""
    from pyarrow.parquet import ParquetFile

    reading.unit = "row"
    with _unpacked(reading.path) as path:
        try:
            with ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False) as file:
                yield from _batches(file, reading)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise ValueError(
                f"{reading.path} is not a Parquet file, or is damaged ({error}). Copy "
                "or download it again"
            ) from None


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    """Parquet is read from its end, so a compressed file is unpacked to disk first."""
    with open(path, "rb") as file:
        is_plain = file.read(4) == b"PAR1"
    if is_plain:
        yield path
        return
    with scratch_folder("tables") as folder:
        with open(folder / "plain", "wb") as plain:
            plain.writelines(read_bytes(path))
        yield folder / "plain"


def _batches(file: ParquetFile, reading: Reading) -> Batches:
    schema, rows, row = file.schema_arrow, file.metadata.num_rows, 1
    paths = {c: _path(c, schema, reading) for c in reading.columns(schema.names)}
    names = list(dict.fromkeys(str(path[0]) for path in paths.values()))

    def cells(batch: pa.RecordBatch) -> dict[ColumnName, pa.Array]:
        batch.validate(full=True)
        found = {c: cells_at(batch[path[0]], path[1:]) for c, path in paths.items()}
        return {c: array.cast(large_type(array.type)) for c, array in found.items()}

    if not rows:
        empty = pa.RecordBatch.from_pylist([], schema)
        yield Batch(cells(empty), np.empty(0, np.int64))
        return
    # The sizes in the file's metadata are too small for dictionary-encoded columns.
    head = next(file.iter_batches(_MEASURED_ROWS, columns=names))
    size = sum(array.nbytes for array in cells(head).values()) // len(head)
    step = int(np.clip(4 * BLOCK_BYTES // max(size, 1), 1, _MAX_BATCH_ROWS))
    share = reading.path.stat().st_size / rows
    # One reader for the whole file would keep every row group's buffers in memory.
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(step, [group], names, use_threads=False):
            yield Batch(cells(batch), np.arange(row, row + len(batch)))
            row += len(batch)
            if reading.progress:
                reading.progress(int(share * len(batch)))


def _path(column: ColumnName, schema: pa.Schema, reading: Reading) -> ValuePath:
    row, names = {field.name: _example(field.type) for field in schema}, schema.names
    if isinstance(column, str) and names.count(column) < 2:
        if found := locate(column, row):
            return found[0]
        names = list(dotted_names(row))
    return (names[find_column(column, names, str(reading.path))],)


class _AnyLength(list[object]):
    """A list that has its one item at every position."""

    def __getitem__(self, position: object) -> object:  # type: ignore[override]
        return super().__getitem__(0)


def _example(kind: pa.DataType) -> object:
    """Return a value with the keys and lists of a type, in which to look names up."""
    if pa.types.is_struct(kind):
        return {field.name: _example(field.type) for field in kind}
    if is_list(kind) and not pa.types.is_map(kind):
        return _AnyLength([_example(kind.value_type)])
    return None
