"""Arrow: the streams that Hugging Face's datasets saves, and Feather files."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from fairseq_ext.formats.tables.columnar import WantedColumns, opened
from fairseq_ext.formats.tables.reading import BATCH_ROWS, Batches, Reading

_FILE_START = b"ARROW1"
_STREAM_END = b"\xff\xff\xff\xff\x00\x00\x00\x00"


def read_arrow(reading: Reading) -> Batches:
    """Yield the wanted columns, in their own types."""
    with opened(reading, "an Arrow") as source:
        schema, batches = _contents(source)
        wanted, row = WantedColumns(schema, reading), 1
        for stored in batches:
            # One stored batch may hold the whole table.
            for start in range(0, len(stored), BATCH_ROWS):
                rows = stored.select(wanted.names).slice(start, BATCH_ROWS)
                yield wanted.batch(rows, row + start)
            row += len(stored)
            if reading.progress:
                reading.progress(stored.nbytes)
        if row == 1:
            yield wanted.empty_batch()


def _contents(source: pa.NativeFile) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    if source.read(len(_FILE_START)) == _FILE_START:
        file = pa.ipc.open_file(source)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    source.seek(0)
    stream = pa.ipc.open_stream(source)
    return stream.schema, _to_the_end(stream, source)


def _to_the_end(
    stream: Iterable[pa.RecordBatch], source: pa.NativeFile
) -> Iterable[pa.RecordBatch]:
    """Yield the batches. Arrow itself stops silently at a cut between two of them."""
    yield from stream
    end = source.tell()
    if source.read_at(len(_STREAM_END), end - len(_STREAM_END)) != _STREAM_END:
        raise pa.ArrowInvalid("its end is missing")
    if end != source.size():
        raise pa.ArrowInvalid("it has more data after its end")
