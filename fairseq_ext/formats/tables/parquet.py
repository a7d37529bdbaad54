"""Parquet."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fairseq_ext.formats.streams import BLOCK_BYTES
from fairseq_ext.formats.tables.columnar import WantedColumns, opened
from fairseq_ext.formats.tables.reading import Batches, Reading

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

# A batch's size is only estimated, and some of its rows may be far larger.
_MAX_BATCH_ROWS = 4096
_MEASURED_ROWS = 16


def read_parquet(reading: Reading) -> Batches:
    """Yield the wanted columns, in their own types."""
    from pyarrow.parquet import ParquetFile

    with opened(reading, "a Parquet") as source:
        file = ParquetFile(
            source,
            buffer_size=BLOCK_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        yield from _batches(file, reading)


def _batches(file: ParquetFile, reading: Reading) -> Batches:
    wanted, row = WantedColumns(file.schema_arrow, reading), 1
    if not file.metadata.num_rows:
        yield wanted.empty_batch()
        return
    # The sizes in the file's metadata are too small for dictionary-encoded columns.
    head = wanted.batch(
        next(file.iter_batches(_MEASURED_ROWS, columns=wanted.names)), 1
    )
    size = sum(cells.nbytes for cells in head.columns.values()) // len(head.lines)
    share = reading.path.stat().st_size / file.metadata.num_rows
    # One reader for the whole file would keep every row group's buffers in memory.
    for group in range(file.num_row_groups):
        stated = file.metadata.row_group(group)
        row_bytes = max(size, stated.total_byte_size // max(stated.num_rows, 1), 1)
        step = int(np.clip(4 * BLOCK_BYTES // row_bytes, 1, _MAX_BATCH_ROWS))
        for rows in file.iter_batches(step, [group], wanted.names, use_threads=False):
            yield wanted.batch(rows, row)
            row += len(rows)
            if reading.progress:
                reading.progress(int(share * len(rows)))
