"""Which use of a row is being read, so that its noise can be new each time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Uses(NamedTuple):
    """An epoch, and which use in it each of some rows is.

    The defaults describe a corpus that is used once in every epoch.
    """

    epoch: int
    #: For each row, or for all: its earlier uses in this epoch.
    repeats: np.ndarray | int = 0
    #: Its earlier uses in the whole run, less one for each earlier epoch.
    ahead: np.ndarray | int = 0

    @property
    def are_usual(self) -> bool:
        return not (np.any(self.repeats) or np.any(self.ahead))

    def take(self, places: np.ndarray) -> Uses:
        """Return the uses of the rows at ``places``."""
        repeats, ahead = (
            counts[places] if isinstance(counts, np.ndarray) else counts
            for counts in (self.repeats, self.ahead)
        )
        return Uses(self.epoch, repeats, ahead)

    def numbered(self, rows: np.ndarray, size: int) -> np.ndarray:
        """Give each use of ``size`` rows its own number. A first use has its row's."""
        return rows + self.repeats * size

    def variants(self, count: int) -> np.ndarray | int:
        """Return whose turn it is, for each row, among ``count`` variants of it."""
        return (self.epoch - 1 + self.ahead) % count
