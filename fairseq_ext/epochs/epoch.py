"""What the iterator needs of an epoch: its rounds, and how far it has got."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fairseq_ext.epochs.journal import Facts
from fairseq_ext.planning.plan import Plan
from fairseq_ext.planning.split_batches import dealt
from fairseq_ext.resume.changes import Carryover
from fairseq_ext.resume.position import Position
from fairseq_ext.resume.saved import SavedEpoch, SavedPosition


@dataclass(frozen=True)
class Dealing:
    """How a plan's batches are dealt to the ranks."""

    rank: int = 0
    ranks: int = 1
    #: The steps in an update, for epoch 1, 2 and so on. The last holds from then on.
    update_freqs: tuple[int, ...] = (1,)
    #: --grouped-shuffling and --skip-remainder-batch.
    grouped: bool = False
    skips_remainder: bool = False
    #: Whether every rank must get rows in every step. fairseq takes empty batches.
    even: bool = False

    def update_freq(self, epoch: int) -> int:
        return self.update_freqs[min(epoch, len(self.update_freqs)) - 1]


class Round(NamedTuple):
    """The batches that are planned together, or those of them still to come."""

    plan: Plan
    #: The batches of all ranks, in the order in which the ranks take them.
    spans: np.ndarray
    steps: int

    def batches_of(self, rank: int, ranks: int, update_freq: int) -> np.ndarray:
        """Return the span of a rank's batch in each step."""
        return dealt(self.spans, self.steps, rank, ranks, update_freq)


class Epoch(Protocol):
    """One epoch, as a series of rounds. ``begin`` or ``resume`` starts it."""

    number: int
    #: The numbers of the steps still to come, or None before it has started.
    steps: range | None
    carryover: Carryover

    @property
    def plan(self) -> Plan:
        """The plan of the whole epoch, if the weights stay as they are."""

    def __len__(self) -> int:
        """Return the number of steps in the whole epoch."""

    def sample_plan(self) -> Plan:
        """Return a plan, as cheap as may be, whose first batch is like any other."""

    def start(self, shuffle: bool, ranks: int | None = None) -> Position:
        """Return the position at the start of ``plan``."""

    def begin(self, shuffle: bool) -> None: ...

    def resume(self, saved: SavedPosition, shuffle: bool) -> None:
        """Go on from a position in the middle of this epoch, or raise ChangedError."""

    def next_round(self) -> Round | None:
        """Plan the next round. The last one must have been handed out in full."""

    def count_step(self) -> None:
        """Note that a step has been handed out."""

    def count_skipped(self, rows: np.ndarray) -> None:
        """Note that the round's next steps, which have these rows, are passed over."""

    def round_facts(self) -> Facts:
        """Return what replay.py needs, to plan the present round again."""

    def facts(self) -> dict[str, str]:
        """Return the facts on which all ranks must agree."""

    def state(self, is_finished: bool) -> SavedEpoch:
        """Return this epoch's part of a saved position."""
