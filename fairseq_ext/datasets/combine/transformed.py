"""Applying a transform to every row, with lengths that stay true."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.datasets.view import DatasetView, Ticket, positions_of
from fairseq_ext.datasets.wrapper import RowWise
from fairseq_ext.samples.rows import Samples


class Transform:
    """A change to a batch of rows, which also says what it does to their lengths."""

    #: With a seed, the result is new in each epoch.
    seed: int | None = None
    changes_lengths = True
    #: Whether it is array code, for which one call on many batches is best.
    columnar = True
    #: Whether lengths can only be known by running it on every row.
    is_measured = False
    #: Whether the noise changes lengths, so that they may fall short of max_lengths.
    has_random_lengths = False

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        """Return new samples. Noise must follow from ``key`` and each row's number."""
        raise NotImplementedError

    def max_lengths(self, lengths: Lengths) -> Lengths:
        """Return the lengths afterwards; the greatest possible, if they are random."""
        return lengths

    def lengths(
        self, source: DatasetView, rows: np.ndarray, epoch: int, key: int
    ) -> Lengths:
        return self.max_lengths(source.lengths(rows, epoch))

    def check(
        self,
        view: Transformed,
        before: Samples,
        after: Samples,
        rows: np.ndarray,
        epoch: int,
    ) -> None:
        """Raise if the lengths are not those that batches were planned with."""


class Transformed(RowWise):
    """``inner`` with a transform applied. ``salt`` tells corpora's noise apart."""

    def __init__(self, inner: DatasetView, transform: Transform, salt: int = 0) -> None:
        super().__init__(inner)
        self._transform, self._salt = transform, salt
        self._is_planned = False
        self.is_noisy = transform.seed is not None
        self.varies_by_epoch = inner.varies_by_epoch or self.is_noisy
        self.lengths_vary = inner.lengths_vary or (
            self.varies_by_epoch
            and (transform.is_measured or transform.has_random_lengths)
        )
        self.columnar = inner.columnar and transform.columnar

    def _over(self, inner: DatasetView, number: int) -> DatasetView:
        salt = key_of(self._salt, number) if number else self._salt
        return Transformed(inner, self._transform, salt)

    def _key(self, epoch: int) -> int:
        seed = self._transform.seed
        return 0 if seed is None else key_of(seed, self._salt, epoch)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        before = self.inner.fetch(indices, epoch)
        after = self._transform.apply(before, indices, self._key(epoch))
        if self._is_planned and len(indices):
            self._transform.check(self, before, after, indices, epoch)
        return after

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        if self.sized:
            return self.fetch(positions_of(tickets), epoch)
        samples = self.inner.finish(tickets, epoch)
        return self._transform.apply(samples, positions_of(tickets), self._key(epoch))

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        if self._transform.is_measured:
            self._is_planned = False  # The fetches that measure have nothing to check.
            lengths = DatasetView.lengths(self, indices, epoch)
        else:
            lengths = self._transform.lengths(
                self.inner, indices, epoch, self._key(epoch)
            )
        self._is_planned = True
        return lengths

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        if self._transform.is_measured:
            return self.lengths(indices, 1)
        self._is_planned = True
        return self._transform.max_lengths(self.inner.max_lengths(indices))


def transformed(dataset: DatasetView, transform: Transform) -> DatasetView:
    """Apply a transform; below any mix if it changes the lengths that shares count."""
    view = Transformed(dataset, transform)
    if transform.changes_lengths and dataset.mixing != "passes":
        return view.push(lambda corpus: corpus)
    return view
