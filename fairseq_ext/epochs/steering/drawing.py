"""Drawing the rows of a mix round by round, so that weights can change in an epoch.

A round is a number of updates under one set of weights. It takes each member's quota
from that member's cursor, and makes exactly as many batches as those updates need.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import BLOCK_ROWS, blocks
from fairseq_ext.core.quotas import CappedError, Meter, When, apportion
from fairseq_ext.core.ragged import offsets_of, ranges
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.epochs.steering import counting
from fairseq_ext.mix.every_use import indices_of_uses
from fairseq_ext.mix.record import Mix
from fairseq_ext.planning.plan import Order, Plan, Request, plan_of
from fairseq_ext.planning.split_batches import steps_needed
from fairseq_ext.resume.cursors import Cursors


class RoundQuotas(NamedTuple):
    """All that a round's plan follows from, besides the cursors."""

    quotas: list[int]
    #: Each member's credit after the round.
    credit: list[float]
    batches: int
    key: int


class Drawing:
    """Draws rows at the cursors of a mix, in one epoch. Rows are indices of ``view``.

    Args:
        view: The dataset, with ``mix.whole()`` in the place of ``mix``. Its indices are
            ``EveryUse``'s.
    """

    def __init__(
        self,
        mix: Mix,
        view: DatasetView,
        request: Request,
        epoch: int,
        cursors: Cursors,
    ) -> None:
        self.mix, self.view, self.request, self.epoch = mix, view, request, epoch
        self.cursors, self.sizes = cursors, cursors.sizes
        #: The index of each member's first row.
        self.starts = offsets_of(self.sizes)

    def epoch_quotas(
        self, when: When, rows: int = 0, meter: Meter | None = None
    ) -> np.ndarray:
        """Return each member's part of an epoch, of at least the usual size."""
        tree, quotas = self.mix.quota_tree, np.zeros_like(self.sizes)
        meter = meter or self.mix.windows.estimate
        for member, quota in tree.runs(max(rows, tree.rows), when, meter):
            quotas[member] += quota
        return quotas

    def _meter(self) -> Meter:
        return self.mix.windows.meter(
            self.epoch, self.cursors.positions, self.cursors.firsts, {}
        )

    def _round_quotas(
        self,
        rows: int,
        part: float,
        when: When,
        meter: Meter,
        due: np.ndarray | None = None,
    ) -> tuple[list[int], list[float]]:
        """Return the quotas and credit of a round that is ``part`` of an epoch.

        The shares are those of a whole epoch at this pace, so ``max_passes`` holds
        for the epoch. Token shares are corrected on the rows of the round itself.
        """
        epoch_rows = max(math.ceil(rows / part - 1e-6), self.mix.quota_tree.rows)

        def paced(member: int, count: int, tolerance: float) -> float:
            if math.isinf(tolerance):
                return meter(member, count, tolerance)
            few = math.ceil(count * rows / epoch_rows)
            return meter(member, few, tolerance * few / count) * count / few

        shares = self.epoch_quotas(when, epoch_rows, paced) / epoch_rows
        credit = np.where(shares > 0, self.cursors.credit, 0)
        wanted = shares * (rows - credit.sum()) + credit
        quotas = apportion(rows, wanted.clip(0).tolist())
        # The credit makes up later for what the rows that are due take from the others.
        if due is not None and due.sum() >= rows:
            quotas = apportion(rows, due.tolist())
        elif due is not None and (quotas < due).any():
            rest = apportion(rows - int(due.sum()), (wanted - due).clip(0).tolist())
            quotas = (due + rest).tolist()
        return quotas, (wanted - quotas).tolist()

    def _next_rows(self, member: int, steps: np.ndarray) -> np.ndarray:
        """Return the member's own rows that lie ``steps`` beyond its cursor."""
        return self.mix.windows.drawn(member, steps + self.cursors.positions[member])

    def _drawn(self, member: int, quota: int) -> np.ndarray:
        """Return the indices of the member's next rows."""
        rows, places = self.cursors.next_rows(member, quota)
        first = self.cursors.firsts[member]
        uses = self.mix.windows.uses_at(member, places, self.epoch, first)
        return indices_of_uses(self.view, rows + self.starts[member], uses)

    def plan(self, quotas: list[int], key: int) -> Plan:
        """Plan the next rows of each member. The cursors stay where they are."""
        rows = [self._drawn(member, quota) for member, quota in enumerate(quotas)]
        request = dataclasses.replace(self.request, seed=key)
        return plan_of(self.view, np.concatenate(rows), request, self.epoch)

    def _drawn_in_bulk(
        self, member: int, quota: int
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the rows of ``_drawn`` in any order, as blocks and their repeats.

        Whole passes are read in file order, which is several times faster than through
        the permutation. So most of a pass is given as all of it, less the rest.
        """
        start, size = int(self.starts[member]), int(self.sizes[member])
        traits, owed = self.mix.children[member].traits, self.cursors.owed[member]
        # Owed rows are listed one by one, and so are rows whose length goes by use.
        is_by_use = traits.varies_by_use and traits.lengths_vary
        listed = self._drawn(member, quota if is_by_use else min(quota, len(owed)))
        for first in range(0, len(listed), BLOCK_ROWS):
            yield listed[first : first + BLOCK_ROWS], 1
        passes, rest = divmod(quota - len(listed), max(size, 1))
        window, sign = (0, rest), 1
        if size > BLOCK_ROWS and 3 * rest > 2 * size:
            passes, window, sign = passes + 1, (rest, size), -1
        if passes:
            yield from ((rows, passes) for rows in blocks(start, start + size))
        for steps in blocks(*window):
            yield self._next_rows(member, steps) + start, sign

    def count_batches(self, quotas: list[int], key: int, ranks: int) -> int:
        """Return how many batches ``plan`` would take on so many ranks.

        With one corpus in each batch, every corpus is rounded up to whole steps.
        """
        request = self.request
        is_sorted = request.order in (Order.COMPACT, Order.BY_LENGTH)
        has_inner_mixes = len(self.view.corpora) > len(quotas)
        if is_sorted and not (request.one_corpus and has_inner_mixes):
            each = [self._drawn_in_bulk(n, k) for n, k in enumerate(quotas) if k]
            groups: list[tuple[Request, Iterable[tuple[np.ndarray, int]]]]
            groups = [(request.within(self.view.budgets[0]), itertools.chain(*each))]
            if request.one_corpus:
                budgets = itertools.compress(self.view.budgets, quotas)
                groups = list(zip(map(request.within, budgets), each, strict=True))
            found = [
                (counting.histogram(self.view, rows, own, self.epoch), own)
                for own, rows in groups
            ]
            counts = [
                counting.batch_count(rows, own)
                for rows, own in found
                if rows is not None
            ]
            # If a histogram is missing, `plan` will say which row is too long.
            if len(counts) == len(found):
                multiple = ranks if request.one_corpus else 1
                return sum(count + -count % multiple for count in counts)
        plan = self.plan(quotas, key)
        if plan.owners is None:
            return len(plan)
        return int(steps_needed(plan.owners, ranks).sum()) * ranks

    def whole_epoch(self, when: When) -> tuple[list[int], int]:
        """Return the quotas and the key of an epoch in which the weights stay."""
        quotas, _ = self._round_quotas(self.mix.quota_tree.rows, 1, when, self._meter())
        return quotas, key_of(self.request.seed, self.epoch)

    def fitted(
        self,
        when: When,
        batches: int,
        epoch_batches: int,
        ranks: int,
        key: int,
        least_rows: int,
        due: np.ndarray,
    ) -> RoundQuotas:
        """Return a round with about the most rows that fit in so many batches.

        Args:
            due: The least rows of each member, as far as they fit.
        """
        part, usual, meter = batches / epoch_batches, len(self.mix), self._meter()
        # One row always fits. The search narrows down from `fits` and `overflows`.
        fits, overflows, rows = 0, math.inf, max(round(usual * part), int(due.sum()), 1)
        while overflows - fits > 1 + fits // 200:
            try:
                quotas, credit = self._round_quotas(rows, part, when, meter, due)
                needed = self.count_batches(quotas, key, ranks)
            except CappedError:
                needed = 2 * batches
            if needed > batches:
                overflows = rows
            else:
                fits, best = rows, RoundQuotas(quotas, credit, batches, key)
                is_usual_epoch = part == 1 and rows == usual
                if batches - needed <= batches // 100 or is_usual_epoch or not needed:
                    break
            guess = rows * batches // needed
            middle = 2 * fits if math.isinf(overflows) else (fits + overflows) // 2
            rows = guess if fits < guess < overflows else int(middle)
        if fits < least_rows:
            return RoundQuotas(
                *self._round_quotas(least_rows, part, when, meter, due), batches, key
            )
        return best

    def cursors_after(
        self, draw: RoundQuotas, trained: np.ndarray | None = None
    ) -> Cursors:
        """Return the cursors after a round.

        Args:
            trained: If the round was cut short, the indices that it handed out. The
                others are then owed.
        """
        after = Cursors(self.mix, self.cursors.positions.copy())
        after.firsts, after.credit = self.cursors.firsts, np.array(draw.credit)
        if trained is not None:
            trained = np.sort(trained % len(self.view))
        for member, quota in enumerate(draw.quotas):
            owed = self.cursors.owed[member]
            after.owed[member] = owed[quota:]
            if trained is not None:
                drawn, _ = self.cursors.next_rows(member, quota)
                unused = _without(drawn, trained - self.starts[member])
                after.owed[member] = np.concatenate([unused, owed[quota:]])
            after.positions[member] += max(quota - len(owed), 0)
        return after


def _without(drawn: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Take out a row's earliest draws, one for each time that it is in ``trained``.

    ``trained`` ascends. What is left then serves the least used rows first.
    """
    order = drawn.argsort(kind="stable")
    rows, firsts = np.unique(drawn[order], return_index=True)
    uses = trained.searchsorted(rows, "right") - trained.searchsorted(rows, "left")
    return np.delete(drawn, order[ranges(firsts, uses)])
