"""Which rows of each corpus a mix uses in an epoch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.lengths import blocks, counted
from fairseq_ext.core.permutation import permute
from fairseq_ext.core.quotas import Branch, Meter, When
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.datasets.view import DatasetView


class Layout(NamedTuple):
    """One epoch of a mix: runs of indices, each served by one corpus."""

    corpora: np.ndarray
    bounds: np.ndarray
    #: For each corpus, where its window starts in its permutation.
    cursors: np.ndarray

    def owners(self, indices: np.ndarray) -> np.ndarray:
        return self.corpora.take(self.bounds[1:].searchsorted(indices, "right"))


def token_moments(corpus: DatasetView, epoch: int) -> tuple[int, float]:
    """Return the sum of the rows' ``ntokens``, and of their squares."""
    known = corpus.__dict__.setdefault("_moments", {})
    if epoch not in known:
        total, squares = 0, 0.0
        for rows in blocks(0, len(corpus)):
            tokens = counted(corpus.lengths(rows, epoch)).astype(np.float64)
            total += int(tokens.sum())
            squares += float(np.square(tokens, out=tokens).sum())
        for old in set(known) - {1}:
            del known[old]
        known[epoch] = total, squares
    return known[epoch]


class Windows:
    """Slides a window over one fixed permutation of each corpus.

    A quota of k from n rows is k // n whole passes, and the next k % n rows of the
    permutation. Each window starts where the one before ended, so no row is ever two
    uses ahead of another. The starts follow from the earlier epochs' quotas alone, so
    a saved start only spares the work of finding it again.
    """

    def __init__(
        self, tree: Branch, corpora: Sequence[DatasetView], keys: Sequence[int]
    ) -> None:
        self._tree, self._corpora, self._keys = tree, corpora, keys
        self._sizes = np.array([max(len(corpus), 1) for corpus in corpora])
        self._layouts: dict[int, Layout] = {}
        for moment in itertools.product(tree.stages, tree.updates):
            # A stage that cannot be filled should fail now, not days into training.
            list(tree.runs(tree.rows, When(*moment), self.estimate))

    def estimate(self, corpus: int, rows: int, tolerance: float) -> float:
        """The meter that goes by a corpus's mean length."""
        total, _ = token_moments(self._corpora[corpus], 1)
        return total * rows / int(self._sizes[corpus])

    def layout(self, epoch: int) -> Layout:
        if self._tree.is_plain:
            epoch = 1
        if epoch not in self._layouts:
            at = max((known for known in self._layouts if known < epoch), default=1)
            known = self._layouts.get(at)
            cursors = np.zeros_like(self._sizes) if known is None else known.cursors
            while True:
                layout, measured = (known, True) if known else self._plan(at, cursors)
                if at == epoch:
                    break
                # Unless they follow the rows drawn, quotas hold for a whole stage.
                stop = min([epoch, *(s for s in self._tree.stages if s > at)])
                span = 1 if measured else stop - at
                quotas = np.zeros_like(cursors)
                np.add.at(quotas, layout.corpora, np.diff(layout.bounds))
                cursors = (cursors + quotas % self._sizes * span) % self._sizes
                at, known = at + span, None
            # Validation may share the mix, and always asks for epoch 1.
            if epoch != 1:
                self._layouts = {e: old for e, old in self._layouts.items() if e == 1}
            self._layouts[epoch] = layout
        return self._layouts[epoch]

    def is_far(self, epoch: int) -> bool:
        """Say whether more than one earlier epoch must be gone through to plan it."""
        return epoch - max((e for e in self._layouts if e <= epoch), default=1) > 1

    def start_at(self, epoch: int, cursors: np.ndarray) -> None:
        """Take the cursors of an epoch as known, and do not go through the earlier."""
        self._layouts[epoch], _ = self._plan(epoch, cursors)

    def _plan(self, epoch: int, cursors: np.ndarray) -> tuple[Layout, bool]:
        """Return an epoch's layout, and whether it depends on the cursors."""
        sums: dict[int, np.ndarray] = {}
        meter = self.meter(epoch, cursors, sums)
        runs = list(self._tree.runs(self._tree.rows, When(epoch), meter))
        corpora, quotas = np.array(runs, np.int64).reshape(-1, 2).T
        return Layout(corpora.copy(), offsets_of(quotas), cursors), bool(sums)

    def meter(
        self, epoch: int, cursors: np.ndarray, sums: dict[int, np.ndarray]
    ) -> Meter:
        """Return the meter of the rows after ``cursors``. It keeps what it reads."""

        def meter(number: int, rows: int, tolerance: float) -> float:
            corpus, size = self._corpora[number], int(self._sizes[number])
            passes, rest = divmod(rows, size)
            is_new = corpus.traits.rows_vary
            total, squares = token_moments(corpus, epoch if is_new else 1)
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
        """Return a corpus's rows at ascending positions, which may wrap round once."""
        size = int(self._sizes[number])
        positions[positions.searchsorted(size) :] -= size
        return permute(positions, size, self._keys[number])

    def rows(self, layout: Layout, run: int, indices: np.ndarray) -> np.ndarray:
        """Return the corpus's rows for ascending indices that lie in one run."""
        number, start = layout.corpora[run], int(layout.bounds[run])
        size = int(self._sizes[number])
        whole = (int(layout.bounds[run + 1]) - start) // size * size
        rows = indices - start
        cut = rows.searchsorted(whole)
        if cut and rows[cut - 1] >= size:
            rows[:cut] -= rows[:cut] // size * size
        if cut < len(rows):
            shift = int(layout.cursors[number]) - whole
            rows[cut:] = self.drawn(number, rows[cut:] + shift)
        return rows
