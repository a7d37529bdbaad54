"""Parquet."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.cache.entries import scratch_folder
from fairseq_ext.formats.streams import BLOCK_BYTES, read_bytes
from fairseq_ext.formats.tables.columns import (
    Batch,
    Reading,
    dotted_names,
    find_column,
    path_to,
    roomy,
)
from fairseq_ext.formats.tables.features import ColumnName

# Rows may be far larger further on than those that were measured.
_MAX_BATCH_ROWS = 1024
_MEASURED_ROWS = 16


def read_parquet(reading: Reading) -> Iterator[Batch]:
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


def _batches(file: Any, reading: Reading) -> Iterator[Batch]:
    schema, rows, row = file.schema_arrow, file.metadata.num_rows, 1
    paths = {c: _path(c, schema, reading) for c in reading.columns(schema.names)}
    names = list(dict.fromkeys(path[0] for path in paths.values()))

    def cells(batch: pa.RecordBatch) -> dict[ColumnName, pa.Array]:
        batch.validate(full=True)
        found = {
            column: pc.struct_field(batch[top], inner) if inner else batch[top]
            for column, (top, *inner) in paths.items()
        }
        return {c: array.cast(roomy(array.type)) for c, array in found.items()}

    if not rows:
        empty = pa.RecordBatch.from_pylist([], schema)
        yield Batch(cells(empty), np.empty(0, np.int64))
        return
    # The file's own figures leave out what a dictionary's values grow to.
    head = next(file.iter_batches(_MEASURED_ROWS, columns=names))
    size = sum(array.nbytes for array in cells(head).values()) // len(head)
    step = int(np.clip(4 * BLOCK_BYTES // max(size, 1), 1, _MAX_BATCH_ROWS))
    share = reading.path.stat().st_size / rows
    # One reader for the whole file would keep what it has read of each row group.
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(step, [group], names, use_threads=False):
            yield Batch(cells(batch), np.arange(row, row + len(batch)))
            row += len(batch)
            if reading.progress:
                reading.progress(int(share * len(batch)))


def _path(column: ColumnName, schema: pa.Schema, reading: Reading) -> tuple[str, ...]:
    tree, names = _tree(schema), schema.names
    if isinstance(column, str) and names.count(column) < 2:
        if path := path_to(column, tree):
            return path
        names = list(dotted_names(tree))
    return (names[find_column(column, names, str(reading.path))],)


def _tree(fields: Any) -> dict[str, Any]:
    return {f.name: _tree(f.type) if pa.types.is_struct(f.type) else 0 for f in fields}
