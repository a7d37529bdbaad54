"""Which rows of each corpus a mix uses in an epoch."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.lengths import blocks, counted, evenly
from fairseq_ext.core.permutation import permute, positions_in
from fairseq_ext.core.quotas import Branch, Meter, When
from fairseq_ext.core.ragged import offsets_of, part_of
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView

#: So many uses show how far noise changes the tokens that a corpus's share counts.
_TRIED_ROWS = 2048


class Layout(NamedTuple):
    """One epoch of a mix: runs of indices, each served by one corpus."""

    epoch: int
    #: The number of each run's corpus.
    corpora: np.ndarray
    #: The first index of each run, then the end of the last run.
    bounds: np.ndarray
    #: For each corpus, the rows that it has given to all earlier epochs.
    cursors: np.ndarray

    def owners(self, indices: np.ndarray) -> np.ndarray:
        """Return the number of the corpus that serves each index."""
        return self.corpora.take(part_of(self.bounds, indices))

    def quotas(self) -> np.ndarray:
        quotas = np.zeros_like(self.cursors)
        np.add.at(quotas, self.corpora, np.diff(self.bounds))
        return quotas

    def cursors_after(self, epochs: int = 1) -> np.ndarray:
        """Return the cursors after so many epochs with these quotas."""
        return self.cursors + self.quotas() * epochs


class Windows:
    """Slides a window over one fixed permutation of each corpus, again and again.

    A quota of k from n rows is k // n whole passes, and the next k % n rows of the
    permutation. Each window starts where the one before ended, so the rows' numbers of
    uses never differ by more than one. These starts, the cursors, follow from the
    earlier epochs' quotas, unless a resumed run gives others to ``starting_at``.
    """

    def __init__(
        self, tree: Branch, corpora: Sequence[DatasetView], keys: Sequence[int]
    ) -> None:
        self._tree, self._corpora = tree, corpora
        #: The key of each corpus's permutation.
        self.keys = keys
        self.sizes = np.array([max(len(corpus), 1) for corpus in corpora])
        self._noise: dict[int, float] = {}
        self._layouts: dict[int, Layout] = {}
        # The epochs whose layouts are never forgotten. Validation may share the mix,
        # and always asks for epoch 1.
        self._pinned = {1}
        for moment in itertools.product(tree.stages, tree.updates):
            # A stage that cannot be filled should fail now, not days into training.
            tree.runs(tree.rows, When(*moment), self.estimate)

    def estimate(self, corpus: int, rows: int, tolerance: float) -> float:
        """A ``Meter`` that reads no rows: it multiplies by the mean length."""
        total, _ = self._corpora[corpus].token_moments(1)
        return total * rows / int(self.sizes[corpus])

    def layout(self, epoch: int) -> Layout:
        """Return an epoch's layout, moving the cursors on from the last one known."""
        if epoch < 0:
            raise ValueError(f"an epoch must be 0 or more, not {epoch}")
        if epoch == 0:  # PyTorch loops count from 0. Its windows end where 1's start.
            first = self.layout(1)
            return first._replace(epoch=0, cursors=first.cursors_after(-1))
        if epoch not in self._layouts:
            at = max((known for known in self._layouts if known < epoch), default=1)
            known = self._layouts.get(at)
            cursors = np.zeros_like(self.sizes) if known is None else known.cursors
            while True:
                layout, measured = (known, True) if known else self._plan(at, cursors)
                if at == epoch:
                    break
                # Quotas that do not depend on the rows drawn hold for a whole stage,
                # so the cursors can skip to its end.
                stop = min([epoch, *(s for s in self._tree.stages if s > at)])
                span = 1 if measured else stop - at
                cursors = layout.cursors_after(span)
                at, known = at + span, None
            if epoch != 1:
                for old in set(self._layouts) - self._pinned:
                    del self._layouts[old]
            self._layouts[epoch] = layout
        return self._layouts[epoch]

    def starting_at(self, epoch: int, cursors: np.ndarray) -> Windows:
        """Return a copy whose windows go on from ``cursors`` in ``epoch``."""
        other = copy.copy(self)
        other._layouts, other._pinned = {}, {1, epoch}
        other.start_at(epoch, cursors)
        return other

    def is_far(self, epoch: int) -> bool:
        """Say whether ``layout(epoch)`` must first lay out several earlier epochs."""
        return epoch - max((e for e in self._layouts if e <= epoch), default=1) > 1

    def start_at(self, epoch: int, cursors: np.ndarray) -> None:
        """Use saved cursors for ``epoch``, so that no earlier epoch is laid out."""
        self._layouts[epoch], _ = self._plan(epoch, cursors)

    def _plan(self, epoch: int, cursors: np.ndarray) -> tuple[Layout, bool]:
        """Return an epoch's layout, and whether it depends on the cursors."""
        sums: dict[int, np.ndarray] = {}
        meter = self.meter(epoch, cursors, cursors, sums)
        runs = self._tree.runs(self._tree.rows, When(epoch), meter)
        corpora, quotas = np.array(runs, np.int64).reshape(-1, 2).T
        return Layout(epoch, corpora.copy(), offsets_of(quotas), cursors), bool(sums)

    def meter(
        self,
        epoch: int,
        cursors: np.ndarray,
        firsts: np.ndarray,
        sums: dict[int, np.ndarray],
    ) -> Meter:
        """Return a ``Meter`` for the rows that follow ``cursors``.

        Args:
            firsts: The cursors with which the epoch began.
            sums: Gets running totals of tokens, for each corpus whose rows have to be
                read. If it stays empty, no result depended on the cursors.
        """

        def read(number: int, rows: int, most: float) -> int:
            if len(sums.get(number, ())) <= rows:
                tokens = []
                for steps in blocks(0, int(min(most, rows + rows // 8 + 64))):
                    places = steps + cursors[number]
                    uses = self.uses_at(number, places, epoch, firsts[number])
                    drawn = self.drawn(number, places)
                    lengths = self._corpora[number].lengths_of_uses(drawn, uses)
                    tokens.append(counted(lengths))
                sums[number] = offsets_of(np.concatenate(tokens))
            return int(sums[number][rows])

        def meter(number: int, rows: int, tolerance: float) -> float:
            corpus, size = self._corpora[number], int(self.sizes[number])
            passes, rest = divmod(rows, size)
            is_new = corpus.traits.rows_vary
            total, squares = corpus.token_moments(epoch if is_new else 1)
            variance = max(squares / size - (total / size) ** 2, 0.0)
            if is_new:
                sums.setdefault(number, np.zeros(1, np.int64))
            # `total` holds for the noise of the very first pass, and for no other's.
            has_new_noise = not is_new and (epoch > 1 or cursors[number] + rows > size)
            spread = rows * (1 + rows / size)
            if tolerance < math.inf and spread * self._noise_of(number) > tolerance**2:
                sums.setdefault(number, np.zeros(1, np.int64))
                if has_new_noise:
                    return read(number, rows, math.inf)
            # The mean will do if the standard error of a draw without replacement is
            # small. Otherwise the rows that are really drawn are read.
            if math.sqrt(variance * rest * (1 - rest / size)) <= tolerance:
                return total * rows / size
            return passes * total + read(number, rest, size)

        return meter

    def _noise_of(self, number: int) -> float:
        """Return the variance of a corpus's tokens, or 0 if noise changes none."""
        corpus = self._corpora[number]
        if corpus.traits.rows_vary or not corpus.traits.lengths_vary:
            return 0.0
        if number not in self._noise:
            rows = evenly(len(corpus), _TRIED_ROWS)
            # The rows of a small corpus are tried in several uses each.
            repeats = np.arange(_TRIED_ROWS) // len(rows)
            rows = np.resize(rows, _TRIED_ROWS)
            first, second = (
                counted(corpus.lengths_of_uses(rows, Uses(epoch, repeats, repeats)))
                for epoch in (1, 2)
            )
            is_noisy = not np.array_equal(first, second)
            self._noise[number] = float(np.var([first, second])) * is_noisy
        return self._noise[number]

    def drawn(self, number: int, places: np.ndarray) -> np.ndarray:
        """Return the rows at some places of a corpus's endlessly repeated order."""
        size = int(self.sizes[number])
        return permute(places - places // size * size, size, self.keys[number])

    def uses_at(self, number: int, places: np.ndarray, epoch: int, first: int) -> Uses:
        """Return the uses that are at ``places``, in an epoch begun at ``first``."""
        corpus, size = self._corpora[number], int(self.sizes[number])
        if not corpus.traits.varies_by_use:
            return Uses(epoch)
        repeats = np.maximum(places - first, 0) // size
        ahead = (places // size - (epoch - 1)) % corpus.variant_count
        return Uses(epoch, repeats, ahead)

    def rows(self, layout: Layout, run: int, indices: np.ndarray) -> np.ndarray:
        """Return the corpus's rows for ascending indices that lie in one run."""
        number, start = layout.corpora[run], int(layout.bounds[run])
        size = int(self.sizes[number])
        whole = (int(layout.bounds[run + 1]) - start) // size * size
        rows = indices - start
        # The run has its whole passes first, in file order, and then the window.
        split = rows.searchsorted(whole)
        if split and rows[split - 1] >= size:
            rows[:split] -= rows[:split] // size * size
        if split < len(rows):
            rows[split:] = self.drawn(number, rows[split:] + layout.cursors[number])
        return rows

    def uses(
        self, layout: Layout, run: int, indices: np.ndarray, rows: np.ndarray
    ) -> Uses:
        """Return the uses at some indices of one run, whose ``rows`` are given."""
        number = layout.corpora[run]
        corpus, size = self._corpora[number], int(self.sizes[number])
        if not corpus.traits.varies_by_use:
            return Uses(layout.epoch)
        # An inner mix that is repeated whole gives each of its corpora several runs.
        earlier = np.diff(layout.bounds[: run + 1])[layout.corpora[:run] == number]
        repeats = (indices - (layout.bounds[run] - earlier.sum())) // size
        if corpus.variant_count == 1:
            return Uses(layout.epoch, repeats)
        passes, cursor = divmod(int(layout.cursors[number]), size)
        ahead = repeats + (passes - (layout.epoch - 1))
        if cursor:  # The rows before the cursor have had one use more.
            ahead += positions_in(rows, size, self.keys[number]) < cursor
        return Uses(layout.epoch, repeats, ahead)
