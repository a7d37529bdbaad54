"""Applying a transform to every row, with lengths that stay true."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.corpus.routed import RowWise
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.walks import MixKind, mix_kind, push
from fairseq_ext.samples.rows import Samples


class Transform:
    """A change to a batch of rows, which also says what it does to their lengths."""

    #: What the recipe calls it. ``preview`` shows the transforms that have a name.
    name: str | None = None
    #: With a seed, the result is new in each epoch.
    seed: int | None = None
    changes_lengths = True
    #: A user's code is called for one batch at a time; array code for many at once.
    runs_user_code = False
    #: Whether lengths can only be known by running it on every row.
    is_measured = False
    #: Whether the noise changes lengths, so that they may fall short of max_lengths.
    has_random_lengths = False

    def applied_to(self, dataset: DatasetView) -> DatasetView:
        """Return the transformed dataset.

        A change of lengths goes below any mix, so that its shares count the new ones.
        """
        view = Transformed(dataset, self)
        if self.changes_lengths and mix_kind(dataset) != MixKind.PASSES:
            return push(view, lambda corpus: corpus)
        return view

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        """Return new samples. Noise must follow from ``key`` and each row's number."""
        raise NotImplementedError

    def max_lengths(self, lengths: Lengths) -> Lengths:
        """Return the lengths afterwards; the greatest possible, if they are random."""
        return lengths

    def lengths(
        self, source: DatasetView, rows: np.ndarray, epoch: int, key: int
    ) -> Lengths:
        """Return the exact lengths that ``source``'s rows have afterwards."""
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
    """``inner`` with a transform applied. ``salt`` gives a corpus its own noise."""

    commutes = True

    def __init__(self, inner: DatasetView, transform: Transform, salt: int = 0) -> None:
        super().__init__(inner)
        self.transform, self._salt, self._is_planned = transform, salt, False
        is_noisy = transform.seed is not None
        follows_tokens = transform.is_measured or transform.has_random_lengths
        self.own_traits = Traits(
            samples_vary=is_noisy,
            lengths_vary=follows_tokens and (is_noisy or inner.traits.samples_vary),
            runs_user_code=transform.runs_user_code,
        )

    def with_children(self, children: Sequence[DatasetView]) -> DatasetView:
        return self.on_corpus(children[0], 0)

    def on_corpus(self, corpus: DatasetView, number: int) -> DatasetView:
        return Transformed(corpus, self.transform, self._salt_of(number))

    def _salt_of(self, number: int) -> int:
        return key_of(self._salt, number) if number else self._salt

    def _key(self, epoch: int) -> int:
        seed = self.transform.seed
        return 0 if seed is None else key_of(seed, self._salt, epoch)

    def rewrite(self, samples: Samples, indices: np.ndarray, epoch: int) -> Samples:
        after = self.transform.apply(samples, indices, self._key(epoch))
        if self._is_planned and len(indices):
            self.transform.check(self, samples, after, indices, epoch)
        return after

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        if self.transform.is_measured:
            self._is_planned = False  # The fetches that measure have nothing to check.
            lengths = DatasetView.lengths(self, indices, epoch)
        else:
            lengths = self.transform.lengths(
                self.inner, indices, epoch, self._key(epoch)
            )
        self._is_planned = True
        return lengths

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        if self.transform.is_measured:
            return self.lengths(indices, 1)
        self._is_planned = True
        return self.transform.max_lengths(self.inner.max_lengths(indices))
