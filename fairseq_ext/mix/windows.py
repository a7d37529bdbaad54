"""Which rows of each corpus a mix uses in an epoch."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.lengths import blocks, counted
from fairseq_ext.core.permutation import permute
from fairseq_ext.core.quotas import Branch, Meter, When
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.corpus.view import DatasetView


class Layout(NamedTuple):
    """One epoch of a mix: runs of indices, each served by one corpus."""

    #: The number of each run's corpus.
    corpora: np.ndarray
    #: The first index of each run, then the end of the last run.
    bounds: np.ndarray
    #: For each corpus, where its window starts in its permutation.
    cursors: np.ndarray

    def owners(self, indices: np.ndarray) -> np.ndarray:
        """Return the number of the corpus that serves each index."""
        return self.corpora.take(self.bounds[1:].searchsorted(indices, "right"))


class Windows:
    """Slides a window over one fixed permutation of each corpus.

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
        self._sizes = np.array([max(len(corpus), 1) for corpus in corpora])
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
        return total * rows / int(self._sizes[corpus])

    def layout(self, epoch: int) -> Layout:
        """Return an epoch's layout, moving the cursors on from the last one known."""
        if self._tree.is_plain:
            epoch = 1
        if epoch < 0:
            raise ValueError(f"an epoch must be 0 or more, not {epoch}")
        if epoch == 0:  # PyTorch loops count from 0. Its windows end where 1's start.
            first = self.layout(1)
            return first._replace(cursors=self.cursors_after(first, -1))
        if epoch not in self._layouts:
            at = max((known for known in self._layouts if known < epoch), default=1)
            known = self._layouts.get(at)
            cursors = np.zeros_like(self._sizes) if known is None else known.cursors
            while True:
                layout, measured = (known, True) if known else self._plan(at, cursors)
                if at == epoch:
                    break
                # Quotas that do not depend on the rows drawn hold for a whole stage,
                # so the cursors can skip to its end.
                stop = min([epoch, *(s for s in self._tree.stages if s > at)])
                span = 1 if measured else stop - at
                cursors = self.cursors_after(layout, span)
                at, known = at + span, None
            if epoch != 1:
                for old in set(self._layouts) - self._pinned:
                    del self._layouts[old]
            self._layouts[epoch] = layout
        return self._layouts[epoch]

    def cursors_after(self, layout: Layout, epochs: int = 1) -> np.ndarray:
        """Return the cursors after so many epochs with the quotas of ``layout``."""
        quotas = np.zeros_like(layout.cursors)
        np.add.at(quotas, layout.corpora, np.diff(layout.bounds))
        moved: np.ndarray = layout.cursors + quotas % self._sizes * epochs
        return moved % self._sizes

    def starting_at(self, epoch: int, cursors: np.ndarray) -> Windows:
        """Return a copy whose windows go on from ``cursors`` in ``epoch``."""
        if self._tree.is_plain:
            epoch = 1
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
        meter = self.meter(epoch, cursors, sums)
        runs = self._tree.runs(self._tree.rows, When(epoch), meter)
        corpora, quotas = np.array(runs, np.int64).reshape(-1, 2).T
        return Layout(corpora.copy(), offsets_of(quotas), cursors), bool(sums)

    def meter(
        self, epoch: int, cursors: np.ndarray, sums: dict[int, np.ndarray]
    ) -> Meter:
        """Return a ``Meter`` for the rows that follow ``cursors``.

        It fills ``sums`` with running totals of tokens, for each corpus whose rows it
        has to read. If ``sums`` stays empty, no result depended on the cursors.
        """

        def meter(number: int, rows: int, tolerance: float) -> float:
            corpus, size = self._corpora[number], int(self._sizes[number])
            passes, rest = divmod(rows, size)
            is_new = corpus.traits.rows_vary
            total, squares = corpus.token_moments(epoch if is_new else 1)
            variance = max(squares / size - (total / size) ** 2, 0.0)
            if is_new:
                sums.setdefault(number, np.zeros(1, np.int64))
            # The mean will do if the standard error of a draw without replacement is
            # small. Otherwise `sums` gets running totals of the rows really drawn.
            if math.sqrt(variance * rest * (1 - rest / size)) <= tolerance:
                return total * rows / size
            if len(sums.get(number, ())) <= rest:
                steps = blocks(0, min(size, rest + rest // 8 + 64))
                drawn = (self.drawn(number, s + cursors[number]) for s in steps)
                tokens = [counted(corpus.lengths(rows, epoch)) for rows in drawn]
                sums[number] = offsets_of(np.concatenate(tokens))
            return passes * total + int(sums[number][rest])

        return meter

    def drawn(self, number: int, positions: np.ndarray) -> np.ndarray:
        """Return the rows at ascending ``positions`` of a corpus's permutation.

        Positions may run past the end by less than one pass. They are overwritten.
        """
        size = int(self._sizes[number])
        positions[positions.searchsorted(size) :] -= size
        return permute(positions, size, self.keys[number])

    def rows(self, layout: Layout, run: int, indices: np.ndarray) -> np.ndarray:
        """Return the corpus's rows for ascending indices that lie in one run."""
        number, start = layout.corpora[run], int(layout.bounds[run])
        size = int(self._sizes[number])
        whole = (int(layout.bounds[run + 1]) - start) // size * size
        rows = indices - start
        # The run has its whole passes first, in file order, and then the window.
        split = rows.searchsorted(whole)
        if split and rows[split - 1] >= size:
            rows[:split] -= rows[:split] // size * size
        if split < len(rows):
            shift = int(layout.cursors[number]) - whole
            rows[split:] = self.drawn(number, rows[split:] + shift)
        return rows
