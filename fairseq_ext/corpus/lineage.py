"""Tracing rows back to their *origins*: their numbers before any filter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.ragged import offsets_of


class Lineage(NamedTuple):
    """Where a dataset's rows come from."""

    #: The number of rows before any filter.
    total: int
    #: The origins of the rows that filters dropped, or None if they are unknown.
    lost: np.ndarray | None
    #: The origin of each row, or None if that is unknown or changes by epoch.
    origins: np.ndarray | None

    @classmethod
    def whole(cls, size: int) -> Lineage:
        return cls(size, np.empty(0, np.int64), np.arange(size))

    @classmethod
    def end_to_end(cls, parts: Sequence[Lineage]) -> Lineage:
        """Return the lineage of several datasets' rows, numbered one after another."""
        *starts, total = offsets_of([part.total for part in parts]).tolist()

        def joined(arrays: list[np.ndarray | None]) -> np.ndarray | None:
            pairs = zip(arrays, starts, strict=True)
            known = [array + start for array, start in pairs if array is not None]
            return np.concatenate(known) if len(known) == len(parts) else None

        return cls(
            total, joined([p.lost for p in parts]), joined([p.origins for p in parts])
        )

    def picked(self, rows: np.ndarray | None, dropped: np.ndarray) -> Lineage:
        """Return the lineage of ``rows``, or of unknown ones, with ``dropped`` lost."""
        if self.lost is None or self.origins is None or rows is None:
            return Lineage(self.total, None if len(dropped) else self.lost, None)
        lost = np.union1d(self.lost, self.origins[dropped])
        return Lineage(self.total, lost, self.origins[rows])


UNTRACEABLE = Lineage(0, None, None)
NO_ROWS = np.empty(0, np.int64)
