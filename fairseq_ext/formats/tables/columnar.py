"""What Parquet and Arrow files have in common: typed columns, read in batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from fairseq_ext.cache.entries import scratch_folder
from fairseq_ext.formats.streams import is_compressed, read_bytes
from fairseq_ext.formats.tables.cell_types import is_list, large_type
from fairseq_ext.formats.tables.column_names import (
    ValuePath,
    cells_at,
    dotted_names,
    find_column,
    locate,
)
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.tables.reading import Batch, Reading


@contextlib.contextmanager
def opened(reading: Reading, kind: str) -> Iterator[pa.NativeFile]:
    """Open a file for Arrow's readers, and explain their errors.

    They begin at a file's end, so a compressed one is unpacked to disk first.
    """
    reading.unit, path = "row", reading.path
    with contextlib.ExitStack() as stack:
        if is_compressed(path):
            path = stack.enter_context(scratch_folder("tables")) / "plain"
            with open(path, "wb") as plain:
                plain.writelines(read_bytes(reading.path))
        try:
            yield stack.enter_context(pa.OSFile(str(path)))
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise ValueError(
                f"{reading.path} is not {kind} file, or is damaged ({error}). Copy "
                "or download it again"
            ) from None


class WantedColumns:
    """Takes the wanted columns out of a file's batches, in their own types."""

    def __init__(self, schema: pa.Schema, reading: Reading) -> None:
        self._schema = schema
        self._paths = {
            column: _path(column, schema, reading)
            for column in reading.columns(schema.names)
        }
        #: The file's own columns that hold them.
        self.names = list(dict.fromkeys(str(path[0]) for path in self._paths.values()))

    def batch(self, rows: pa.RecordBatch, first_row: int) -> Batch:
        rows.validate(full=True)
        columns = {}
        for column, (name, *inner) in self._paths.items():
            cells = cells_at(rows[name], tuple(inner))
            columns[column] = cells.cast(large_type(cells.type))
        return Batch(columns, np.arange(first_row, first_row + len(rows)))

    def empty_batch(self) -> Batch:
        return self.batch(pa.RecordBatch.from_pylist([], self._schema), 1)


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
