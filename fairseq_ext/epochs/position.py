"""How far an epoch has got, in terms that hold for any number of ranks."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fairseq_ext.epochs.plan import Plan
from fairseq_ext.epochs.spans import filled

#: The version of what is saved under ``fairseq_ext`` in the iterator's state. 2 adds
#: cursors, rounds and batches of one corpus; a position with none of them is still a 1.
POSITION_VERSION = 2


@dataclass(frozen=True)
class Position:
    """The batches of an epoch stand in one queue, and ranks take them in turn.

    What has been used is therefore a stretch of the queue. It is kept as legs of
    (ranks, steps), because ``--grouped-shuffling`` forms the rest of the queue anew
    for each number of ranks.
    """

    batches: int
    seed: int
    shuffle: bool
    grouped: bool
    #: The ranks that began the epoch, and how many batches of its queue are used.
    #: The others are the remainder that ``--skip-remainder-batch`` leaves out.
    ranks: int
    used: int
    #: How many batches at the end are left out of the shuffle, to match stock's.
    unshuffled: int = 0
    legs: tuple[tuple[int, int], ...] = field(default=())

    def _grouped(self, batches: np.ndarray, ranks: int) -> np.ndarray:
        """Shuffle runs of like length. The short last run is kept, unlike in stock."""
        size = ranks if self.grouped else 1
        runs = (len(batches) - self.unshuffled) // size
        order = np.random.RandomState(self.seed).permutation(max(runs, 0))
        whole = batches[: len(order) * size].reshape(-1, size)[order]
        return np.concatenate([whole.reshape(-1), batches[whole.size :]])

    def queue(self) -> np.ndarray:
        """Return every batch, in the order of the ranks that began the epoch."""
        batches = np.arange(self.batches)
        return self._grouped(batches, self.ranks) if self.shuffle else batches

    def remaining(self, ranks: int) -> np.ndarray:
        """Return the batches still to come, in order, for so many ranks."""
        queue, before = self.queue()[: self.used], self.ranks
        for now, steps in (*self.legs, (ranks, 0)):
            if now != before and self.grouped and self.shuffle:
                queue = self._grouped(np.sort(queue), now)
            queue, before = queue[now * steps :], now
        return queue

    def remaining_spans(self, plan: Plan, ranks: int) -> np.ndarray:
        """Return the spans of the batches still to come."""
        if plan.owners is None:
            return plan.spans(self.remaining(ranks))
        # Other ranks need other batches, since no step may mix corpora.
        spans, before = plan.spans(self.queue()[: self.used]), self.ranks
        for now, steps in (*self.legs, (ranks, 0)):
            if now != before:
                spans = np.sort(spans[spans[:, 0] < spans[:, 1]], axis=0)
                owners = plan.owners[plan.bounds.searchsorted(spans[:, 0], "right") - 1]
                spans, _ = filled(spans, owners, now)
                spans = spans[self._grouped(np.arange(len(spans)), now)]
            spans, before = spans[now * steps :], now
        return spans

    def steps_taken(self, ranks: int) -> int:
        """Return the steps of the last leg, if that had so many ranks."""
        return self.legs[-1][1] if self.legs and self.legs[-1][0] == ranks else 0

    def after(self, ranks: int, steps: int) -> Position:
        if not steps:
            return self
        earlier = self.steps_taken(ranks)
        legs = self.legs[:-1] if earlier else self.legs
        return replace(self, legs=(*legs, (ranks, earlier + steps)))

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "legs": [list(leg) for leg in self.legs]}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Position:
        return cls(**{**saved, "legs": tuple(map(tuple, saved["legs"]))})


def without_remainder(batches: int, ranks: int, update_freq: int) -> int:
    """Return how many batches ``--skip-remainder-batch`` keeps in stock fairseq."""
    steps = max(-(-batches // ranks) - 1, 0)
    return (steps - steps % update_freq) * ranks


def differences(
    before: dict[str, str], now: dict[str, str], labels: tuple[str, str]
) -> list[str]:
    """Say how two sets of settings differ."""
    found = [
        f"{key}: {before.get(key, 'none')} {labels[0]}, {now.get(key, 'none')} "
        f"{labels[1]}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
    return found if len(found) <= 12 else [*found[:10], f"{len(found) - 10} more"]
