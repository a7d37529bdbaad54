"""One table entry of the cache, and the text of its columns."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fairseq_ext.cache.file_digests import remembered
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import map_file
from fairseq_ext.formats.streams import BLOCK_BYTES, Progress
from fairseq_ext.formats.texts import Content, Text


class Notes(NamedTuple):
    """What the reader found out about a file. ``Reading`` describes most fields."""

    rows: int
    unit: str
    delimiter: str | None
    #: How many rows were dropped, by `where` and as bad.
    where: int
    bad_rows: int
    first_fault: str
    names: list[str]
    empty_last_lines: int

    @property
    def rows_in_file(self) -> int:
        return self.rows + self.where + self.bad_rows


class _Survey(NamedTuple):
    """What one pass over a column of text finds."""

    lengths_hash: str
    text_hash: str
    size: int
    has_line_breaks: bool


class TablePart:
    """One entry: the rows of one file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes = Notes(**json.loads((folder / "notes.json").read_bytes()))

    def __len__(self) -> int:
        return self.notes.rows

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return TablePart, (self.folder,)

    def _open(self) -> pa.ipc.RecordBatchFileReader:
        return pa.ipc.open_file(pa.py_buffer(map_file(self.folder / "table.arrow")))

    @cached_property
    def schema(self) -> pa.Schema:
        return self._open().schema

    @cached_property
    def table(self) -> pa.Table:
        return self._open().read_all()

    @property
    def positions(self) -> np.ndarray:
        """Each row's position among all the rows of the file, dropped ones too."""
        return map_file(self.folder / "positions").view("<i8")

    def blocks(self, field: str) -> Iterator[pa.Array]:
        """Yield a field's cells, about a megabyte at a time."""
        for number in range(self._open().num_record_batches):
            # A new mapping for each chunk, so that its pages are freed after use.
            chunk = self._open().get_batch(number)[field]
            step = max(1, len(chunk) * BLOCK_BYTES // max(chunk.nbytes, 1))
            for start in range(0, len(chunk), step):
                yield chunk.slice(start, step)


class ColumnText(Text):
    """A row for every cell of a text field, line breaks or not."""

    def __init__(
        self, part: TablePart, field: str, file: Path, locate: Callable[[int], str]
    ) -> None:
        self._part, self._field, self.file, self._locate = part, field, file, locate

    @cached_property
    def _survey(self) -> _Survey:
        def compute() -> str:
            lengths, content = hashlib.sha256(), hashlib.sha256()
            size, has_breaks = 0, False
            for cells in self._part.blocks(self._field):
                ends = np.frombuffer(cells.buffers()[1], np.int64)[cells.offset :]
                data = cells.buffers()[2][ends[0] : ends[len(cells)]].to_pybytes()
                lengths.update(np.diff(ends[: len(cells) + 1]).data)
                content.update(data)
                size, has_breaks = size + cells.nbytes, has_breaks or b"\n" in data
            hashes = lengths.hexdigest(), content.hexdigest()
            return json.dumps([*hashes, size, has_breaks])

        key = digest("column", self._part.folder.name, self._field)
        return _Survey(*json.loads(remembered(key, compute)))

    @property
    def content(self) -> Content:
        return ["column", self._survey.lengths_hash, self._survey.text_hash]

    @property
    def has_line_breaks(self) -> bool:
        return self._survey.has_line_breaks

    @property
    def size(self) -> int:
        return self._survey.size

    def blocks(self, progress: Progress | None = None) -> Iterator[pa.Array]:
        for cells in self._part.blocks(self._field):
            # A copy, since pickling a slice for a worker would send its whole chunk.
            yield pa.concat_arrays([cells])
            if progress:
                progress(cells.nbytes)

    def locate(self, row: int) -> str:
        return self._locate(row)
