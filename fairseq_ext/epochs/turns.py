"""Counting training's *turns*, to skip some and to note the others in the journal.

A turn is the batches that are meant for one update. It makes no update if it is
skipped, or if fairseq drops it for an overflow or for lack of memory.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping

import numpy as np

from fairseq_ext.epochs.journal import Entry, Facts, Journal


class Turns:
    """Lasts for a whole launch, while fairseq makes a new iterator for each epoch.

    Args:
        updates: Returns the trainer's count of updates.
        taken: The turns of the run so far.
        skips: For each number of ``--skip-updates``, the turn that it stands for.

    Attributes:
        facts: What the journal is to say of the next update.
    """

    def __init__(
        self, updates: Callable[[], int], taken: int, skips: Mapping[int, int]
    ) -> None:
        self._updates, self.taken, self.skips = updates, taken, skips
        self._numbers = {turn: number for number, turn in skips.items()}
        self._skipped = sorted(self._numbers)
        self.journal: Journal | None = None
        self.facts: Facts = {}
        #: The update and the turn that would go on with the journal's last entry.
        self._expected: tuple[int, int] | None = None

    @property
    def skipped(self) -> int:
        """How many turns the run has skipped so far."""
        return bisect.bisect(self._skipped, self.taken)

    @property
    def next_skip(self) -> int | None:
        """The number under which the next turn is to be skipped, if it is."""
        return self._numbers.get(self.taken + 1)

    def skipped_steps(self, steps: int, update_freq: int) -> np.ndarray:
        """Mark, among so many steps from now on, those that are to be skipped."""
        return np.isin(self.taken + 1 + np.arange(steps) // update_freq, self._skipped)

    def begin_round(self, facts: Callable[[], Facts]) -> None:
        if self.journal is not None:
            self.facts, self._expected = self.facts | facts(), None

    def take(self, step: int) -> None:
        """Count the turn that begins at a step of the round."""
        if self.journal is not None and self.next_skip is None:
            update, turn = self._updates(), self.taken
            if (update, turn) == self._expected:
                self.journal.add_update()
            else:
                at = {"update": update, "turn": turn, "step": step}
                self.journal.write(Entry({**self.facts, "at": at}, 1, is_own=True))
            self._expected = update + 1, turn + 1
        self.taken += 1
