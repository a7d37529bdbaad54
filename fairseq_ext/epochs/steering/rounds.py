"""Drawing the rows of a mix round by round, so that weights can change in an epoch.

A round is a number of updates under one set of weights. It takes each corpus's quota
from that corpus's cursor, and makes exactly as many batches as those updates need.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.quotas import CappedError, Meter, When, apportion
from fairseq_ext.core.ragged import offsets_of, ranges
from fairseq_ext.datasets.mixing.mix import Mix
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import Wrapper
from fairseq_ext.epochs.plan import Plan, Request, make_plan


class Round(NamedTuple):
    """All that a round's plan follows from, besides the cursors."""

    quotas: list[int]
    #: The part of a row by which each corpus is behind its share, afterwards.
    credit: list[float]
    batches: int
    key: int


class _Picked(Wrapper):
    commutes, drop_reason = False, None
    with_children = Wrapper.copy_with

    def __init__(self, inner: DatasetView, rows: np.ndarray) -> None:
        self._adopt([inner])
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def route(self, indices: np.ndarray, epoch: int) -> tuple[int, np.ndarray]:
        return 0, self._rows.take(indices)


def plan_of(view: DatasetView, rows: np.ndarray, request: Request, epoch: int) -> Plan:
    """Plan the batches of some rows of ``view``, which may repeat."""
    plan = make_plan(_Picked(view, rows), request, epoch)
    return dataclasses.replace(plan, indices=rows.take(plan.indices))


class Rounds:
    """The cursors of a mix in one epoch. Rows are given as indices of ``view``.

    Args:
        view: The dataset, with ``mix.whole()`` in the place of ``mix``.
        saved: What ``state`` gave earlier, for corpora that may since have changed.
    """

    def __init__(
        self,
        mix: Mix,
        view: DatasetView,
        request: Request,
        epoch: int,
        saved: dict[str, Any] | None,
    ) -> None:
        self.mix, self.view, self.request, self.epoch = mix, view, request, epoch
        self.sizes = np.array([len(corpus) for corpus in mix.children])
        #: The index of each corpus's first row.
        self.starts = offsets_of(self.sizes)
        self._credit = np.zeros(len(self.sizes))
        #: Rows that were drawn but never trained on. They are drawn again first.
        self._owed = [np.empty(0, np.int64)] * len(self.sizes)
        if saved is None:  # It goes on from where unsteered epochs would have got to.
            self._cursors = mix.windows.layout(epoch).cursors.copy()
            return
        self._cursors = np.zeros_like(self.sizes)
        for number, name in enumerate(mix.names):
            if (own := saved.get(name)) and own["rows"] == self.sizes[number]:
                self._cursors[number] = own["cursor"]
                self._credit[number] = own["credit"]
                self._owed[number] = np.asarray(own["owed"], np.int64)

    def state(self) -> dict[str, Any]:
        return {
            name: {
                "rows": int(self.sizes[number]),
                "cursor": int(self._cursors[number]),
                "credit": float(self._credit[number]),
                "owed": torch.tensor(owed) if len(owed) else [],
            }
            for number, (name, owed) in enumerate(
                zip(self.mix.names, self._owed, strict=True)
            )
        }

    def epoch_quotas(
        self, when: When, rows: int = 0, meter: Meter | None = None
    ) -> np.ndarray:
        """Return each corpus's part of an epoch, of at least the usual size."""
        tree, quotas = self.mix.quota_tree, np.zeros_like(self.sizes)
        meter = meter or self.mix.windows.estimate
        for corpus, quota in tree.runs(max(rows, tree.rows), when, meter):
            quotas[corpus] += quota
        return quotas

    def _round(
        self, rows: int, part: float, when: When, meter: Meter
    ) -> tuple[list[int], list[float]]:
        """Return the quotas and credit of a round that is ``part`` of an epoch.

        The shares are those of a whole epoch at this pace, so ``max_passes`` holds
        for the epoch. Token shares are corrected on the rows of the round itself.
        """
        epoch_rows = max(math.ceil(rows / part - 1e-6), self.mix.quota_tree.rows)

        def paced(corpus: int, count: int, tolerance: float) -> float:
            if math.isinf(tolerance):
                return meter(corpus, count, tolerance)
            few = math.ceil(count * rows / epoch_rows)
            return meter(corpus, few, tolerance * few / count) * count / few

        shares = self.epoch_quotas(when, epoch_rows, paced) / epoch_rows
        credit = np.where(shares > 0, self._credit, 0)
        wanted = shares * (rows - credit.sum()) + credit
        quotas = apportion(rows, wanted.clip(0).tolist())
        return quotas, (wanted - quotas).tolist()

    def _drawn(self, number: int, quota: int) -> np.ndarray:
        owed, size = self._owed[number][:quota], self.sizes[number]
        fresh = quota - len(owed)
        if not fresh:
            return owed
        positions = self._cursors[number] + np.arange(min(fresh, size))
        rows = self.mix.windows.drawn(number, positions)
        return np.concatenate([owed, np.resize(rows, fresh)])

    def _unsplit(self, quotas: list[int], key: int) -> Plan:
        rows = [
            self._drawn(n, quota) + self.starts[n] for n, quota in enumerate(quotas)
        ]
        request = dataclasses.replace(self.request, seed=key)
        return plan_of(self.view, np.concatenate(rows), request, self.epoch)

    def whole_epoch(self, when: When) -> Plan:
        """Return the plan that an epoch would have if the weights stayed."""
        meter = self.mix.windows.meter(self.epoch, self._cursors, {})
        quotas, _ = self._round(self.mix.quota_tree.rows, 1, when, meter)
        return self._unsplit(quotas, key_of(self.request.seed, self.epoch))

    def plan(self, round_: Round, ranks: int) -> Plan:
        return self._unsplit(round_.quotas, round_.key).split(ranks, round_.batches)

    def fitted(
        self, when: When, batches: int, epoch_batches: int, ranks: int, key: int
    ) -> Round:
        """Return a round with about the most rows that fit in so many batches."""
        part, usual = batches / epoch_batches, self.mix.quota_tree.rows
        meter = self.mix.windows.meter(self.epoch, self._cursors, {})
        # One row always fits. The search narrows down from `fits` and `overflows`.
        fits, overflows, rows = 0, math.inf, max(round(usual * part), 1)
        while overflows - fits > 1 + fits // 200:
            try:
                quotas, credit = self._round(rows, part, when, meter)
                needed = self._unsplit(quotas, key).batches_on(ranks)
            except CappedError:
                needed = 2 * batches
            if needed > batches:
                overflows = rows
            else:
                fits, best = rows, Round(quotas, credit, batches, key)
                is_usual_epoch = part == 1 and rows == usual
                if batches - needed <= batches // 100 or is_usual_epoch or not needed:
                    break
            guess = rows * batches // needed
            middle = 2 * fits if math.isinf(overflows) else (fits + overflows) // 2
            rows = guess if fits < guess < overflows else int(middle)
        return best

    def finish(self, round_: Round, trained: np.ndarray | None = None) -> None:
        """Move the cursors past a round. If it was cut short, give what was trained."""
        for number, quota in enumerate(round_.quotas):
            owed = self._owed[number]
            rest = owed[quota:]
            if trained is not None:
                own = trained - self.starts[number]
                rest = np.concatenate([_without(self._drawn(number, quota), own), rest])
            if quota > len(owed):
                self._cursors[number] += quota - len(owed)
                self._cursors[number] %= self.sizes[number]
            self._owed[number] = rest
        self._credit = np.array(round_.credit)


def _without(drawn: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Take out a row's earliest draws, one for each time that it is in ``trained``.

    ``trained`` ascends. What is left then serves the least used rows first.
    """
    order = drawn.argsort(kind="stable")
    rows, firsts = np.unique(drawn[order], return_index=True)
    uses = trained.searchsorted(rows, "right") - trained.searchsorted(rows, "left")
    return np.delete(drawn, order[ranges(firsts, uses)])
