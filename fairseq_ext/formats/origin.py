"""Where rows come from: their files and lines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairseq_ext.core.errors import printable
from fairseq_ext.core.files import map_file
from fairseq_ext.core.ragged import by_part, offsets_of, ranges


@dataclass(frozen=True)
class Places:
    """The lines behind some rows, end to end. A block or a join has several.

    Attributes:
        counts: For each row, how many of the entries are its own.
        files: For each entry, its file's path. None if it has no known file.
        lines: Its line there, from 1. Without a file, its row in its source, from 1.
        clips: For audio, the clip's path and stretch as text. Else None.
    """

    counts: np.ndarray
    files: np.ndarray
    lines: np.ndarray
    clips: np.ndarray

    @classmethod
    def of(
        cls,
        files: np.ndarray | str | None,
        lines: np.ndarray,
        clips: Sequence[str] | None = None,
    ) -> Places:
        """Return the places of rows that have one line each."""
        size = len(lines)
        return cls(
            np.ones(size, np.int64),
            np.full(size, files, object),
            lines,
            np.full(size, clips, object),
        )

    @classmethod
    def end_to_end(cls, parts: Sequence[Places]) -> Places:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def take(self, rows: np.ndarray) -> Places:
        counts = self.counts[rows]
        at = ranges(offsets_of(self.counts)[rows], counts)
        return Places(counts, self.files[at], self.lines[at], self.clips[at])

    def grouped(self, sizes: np.ndarray) -> Places:
        """Make one row of the first ``sizes[0]`` rows, one of the next, and so on."""
        counts = np.diff(offsets_of(self.counts)[offsets_of(sizes)])
        return Places(counts, self.files, self.lines, self.clips)


class Origin:
    """Turns the number of a row into its file and line.

    Args:
        files: The files, in the order in which their rows come.
        counts: How many rows each has.
        lines: For tables, whose rows are not simply lines: for each file, a file of
            int64 line numbers.
        units: For each file, the word for those numbers; ``line`` by default.
    """

    def __init__(
        self,
        files: Sequence[Path],
        counts: Sequence[int],
        *,
        lines: Sequence[Path] = (),
        units: Sequence[str] = (),
    ) -> None:
        self.files = [str(file) for file in files]
        self.counts = [int(count) for count in counts]
        self._lines, self._units = [str(path) for path in lines], units

    def lines_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's file, as a position in ``files``, and its line from 1."""
        numbers, lines = np.empty((2, len(rows)), np.int64)
        for number, at, own in by_part(offsets_of(self.counts), rows):
            numbers[at], lines[at] = number, own + 1
            if self._lines:
                lines[at] = map_file(self._lines[number]).view("<i8")[own]
        return numbers, lines

    def places(self, rows: np.ndarray, clips: Sequence[str] | None = None) -> Places:
        numbers, lines = self.lines_of(rows)
        return Places.of(np.array(self.files, object)[numbers], lines, clips)

    def __call__(self, row: int) -> str:
        [number], [line] = self.lines_of(np.array([row]))
        unit = self._units[number] if self._units else "line"
        return f"{printable(self.files[number])}, {unit} {line}"

    def file_of(self, row: int) -> str:
        return self.files[np.cumsum(self.counts).searchsorted(row, "right")]
