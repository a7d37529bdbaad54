"""Where a row comes from, for error messages."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fairseq_ext.core.errors import printable
from fairseq_ext.core.files import map_file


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

    def __call__(self, row: int) -> str:
        ends = np.cumsum(self.counts)
        number = int(ends.searchsorted(row, "right"))
        row -= ends[number] - self.counts[number]
        line = (
            map_file(self._lines[number]).view("<i8")[row] if self._lines else row + 1
        )
        unit = self._units[number] if self._units else "line"
        return f"{printable(self.files[number])}, {unit} {line}"

    def file_of(self, row: int) -> str:
        return self.files[np.cumsum(self.counts).searchsorted(row, "right")]
