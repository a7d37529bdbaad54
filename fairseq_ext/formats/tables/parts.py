"""One table entry of the cache, and the text of its columns."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fairseq_ext.cache.file_digests import remembered
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import map_file
from fairseq_ext.formats.streams import BLOCK_BYTES, Progress
from fairseq_ext.formats.texts import Text


class TablePart:
    """The rows of one file or, if release 0.1.0 made it, of all files of a glob."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.counts, self.units, self.delimiters = self._read("files.json")
        has_notes = (folder / "notes.json").exists()
        self.notes: dict[str, Any] = self._read("notes.json") if has_notes else {}

    def _read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes())

    def __len__(self) -> int:
        return int(sum(self.counts))

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return TablePart, (self.folder,)

    def _open(self) -> Any:
        return pa.ipc.open_file(pa.py_buffer(map_file(self.folder / "table.arrow")))

    @cached_property
    def schema(self) -> pa.Schema:
        return self._open().schema

    @cached_property
    def table(self) -> pa.Table:
        return self._open().read_all()

    def blocks(self, field: str) -> Iterator[pa.Array]:
        """Yield a field's cells, about a megabyte at a time."""
        for number in range(self._open().num_record_batches):
            # Each chunk has its own mapping, whose pages leave the process with it.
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
    def _survey(self) -> list[Any]:
        """Hashes of the lengths and of the text; its size; whether it has an LF."""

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
        return list(json.loads(remembered(key, compute)))

    @property
    def content(self) -> Any:
        return ["column", *self._survey[:2]]

    @property
    def has_line_breaks(self) -> bool:
        return bool(self._survey[3])

    @property
    def size(self) -> int:
        return int(self._survey[2])

    def blocks(self, progress: Progress | None = None) -> Iterator[pa.Array]:
        for cells in self._part.blocks(self._field):
            # A slice would take its whole chunk with it to a worker.
            yield pa.concat_arrays([cells])
            if progress:
                progress(cells.nbytes)

    def locate(self, row: int) -> str:
        return self._locate(row)
