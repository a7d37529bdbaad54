"""How far a fixed epoch has got, in terms that hold for any number of ranks.

The batches of an epoch stand in one queue, and the ranks take them in turn. A step is
one batch for each rank. What has been trained is therefore the head of the queue.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from fairseq_ext.core.permutation import permute
from fairseq_ext.planning.plan import Plan
from fairseq_ext.planning.split_batches import filled, without_empty

_Self = TypeVar("_Self", bound="_Legs")


@dataclass(frozen=True, kw_only=True)
class _Legs:
    #: The (ranks, steps) of each stretch of the run between changes of ranks. A count
    #: of batches would not do, since the rest of the queue may depend on the ranks.
    legs: tuple[tuple[int, int], ...] = ()

    def steps_taken(self, ranks: int) -> int:
        """Return the steps of the last leg, if that had so many ranks."""
        return self.legs[-1][1] if self.legs and self.legs[-1][0] == ranks else 0

    def after(self: _Self, ranks: int, steps: int) -> _Self:
        """Return the position after ``steps`` more steps on so many ranks."""
        if not steps:
            return self
        earlier = self.steps_taken(ranks)
        legs = self.legs[:-1] if earlier else self.legs
        return replace(self, legs=(*legs, (ranks, earlier + steps)))

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "legs": [list(leg) for leg in self.legs]}

    @classmethod
    def from_dict(cls: type[_Self], saved: dict[str, Any]) -> _Self:
        return cls(**{**saved, "legs": tuple(map(tuple, saved["legs"]))})


def _by_corpus(plan: Plan, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the spans that have rows, in the plan's order, and the corpus of each."""
    spans = np.sort(spans[spans[:, 0] < spans[:, 1]], axis=0)
    batches = plan.bounds.searchsorted(spans[:, 0], "right") - 1
    return spans, np.asarray(plan.owners)[batches]


@dataclass(frozen=True)
class Position(_Legs):
    """A position in fairseq's queue, whose last step may have empty batches."""

    batches: int
    seed: int
    shuffle: bool
    #: Whether whole steps are shuffled, as by ``--grouped-shuffling``.
    grouped: bool
    #: The number of ranks that began the epoch.
    ranks: int
    #: How many batches are trained. ``--skip-remainder-batch`` leaves out the others.
    used: int
    #: How many batches at the end are left out of the shuffle, to match stock's order.
    unshuffled: int = 0

    def _shuffled(self, batches: np.ndarray, ranks: int) -> np.ndarray:
        """Shuffle batches, or whole steps. Unlike stock, keep a short last step."""
        size = ranks if self.grouped else 1
        runs = (len(batches) - self.unshuffled) // size
        order = np.random.RandomState(self.seed).permutation(max(runs, 0))
        whole = batches[: len(order) * size].reshape(-1, size)[order]
        return np.concatenate([whole.reshape(-1), batches[whole.size :]])

    def queue(self) -> np.ndarray:
        """Return every batch's number, in the order that the epoch began with."""
        batches = np.arange(self.batches)
        return self._shuffled(batches, self.ranks) if self.shuffle else batches

    def skipped(self) -> np.ndarray:
        """Return the numbers of the batches that ``--skip-remainder-batch`` skips."""
        return self.queue()[self.used :]

    def remaining(self, ranks: int) -> np.ndarray:
        """Return the numbers of the batches still to come, for so many ranks."""
        queue, before = self.queue()[: self.used], self.ranks
        for now, steps in (*self.legs, (ranks, 0)):
            if now != before and self.grouped and self.shuffle:
                queue = self._shuffled(np.sort(queue), now)
            queue, before = queue[now * steps :], now
        return queue

    def remaining_spans(self, plan: Plan, ranks: int) -> np.ndarray:
        """Return the spans of the batches still to come, for so many ranks."""
        if plan.owners is None:
            return plan.spans(self.remaining(ranks))
        # No step may mix corpora, so other ranks need the batches split another way.
        spans, before = plan.spans(self.queue()[: self.used]), self.ranks
        for now, steps in (*self.legs, (ranks, 0)):
            if now != before:
                spans, _ = filled(*_by_corpus(plan, spans), now)
                spans = spans[self._shuffled(np.arange(len(spans)), now)]
            spans, before = spans[now * steps :], now
        return spans


@dataclass(frozen=True)
class EvenPosition(_Legs):
    """A position in ``BatchLoader``'s queue, whose steps have rows for every rank."""

    #: Shuffles the batches. With None they keep the plan's order.
    key: int | None
    #: Whether batches that make no whole step are left out, instead of being split.
    drop_last: bool

    def _order(self, count: int) -> np.ndarray:
        numbers = np.arange(count)
        return numbers if self.key is None else permute(numbers, count, self.key)

    def remaining_spans(self, plan: Plan, ranks: int) -> np.ndarray:
        """Return the spans of the batches still to come, for so many ranks."""
        spans, before = plan.spans(self._order(len(plan))), 1
        for now, steps in (*self.legs, (ranks, 0)):
            if now != before and len(spans):
                spans = self._whole_steps(plan, spans, now)
            spans, before = spans[now * steps :], now
        return spans

    def _whole_steps(self, plan: Plan, spans: np.ndarray, ranks: int) -> np.ndarray:
        if plan.owners is None and self.drop_last:
            return spans[: len(spans) - len(spans) % ranks]
        if plan.owners is None:
            return without_empty(spans, None, ranks)
        spans, owners = _by_corpus(plan, spans)
        if self.drop_last:
            place = np.arange(len(owners)) - owners.searchsorted(owners)
            spans = spans[place < (np.bincount(owners) // ranks * ranks)[owners]]
        else:
            spans = without_empty(spans, owners, ranks)
        steps = spans.reshape(-1, ranks, 2)
        return steps[self._order(len(steps))].reshape(-1, 2)


def without_remainder(batches: int, ranks: int, update_freq: int) -> int:
    """Return how many batches ``--skip-remainder-batch`` keeps in stock fairseq."""
    steps = max(-(-batches // ranks) - 1, 0)
    return (steps - steps % update_freq) * ranks
