"""The base class of the public datasets, which delegate to an inner dataset."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.lengths import MaxPositions, too_long
from fairseq_ext.corpus.filtering import within
from fairseq_ext.corpus.routed import RowWise
from fairseq_ext.corpus.streaming import finish, pull
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.combine.join_limits import limit_joins
from fairseq_ext.datasets.walks import MixKind, mix_kind
from fairseq_ext.samples.rows import Sample

SomeFacade = TypeVar("SomeFacade", bound="Facade")


class Facade(RowWise):
    """A public class around ``inner``, the dataset that does the work.

    It remembers ``inner`` as it was built, so that each length limit is applied to all
    the rows, and not to those left by an earlier limit.
    """

    def __init__(self, inner: DatasetView) -> None:
        super().__init__(inner)
        self._unlimited = inner
        self._limit: tuple[MaxPositions, int | None] = (None, None)

    @property
    def commutes(self) -> bool:  # type: ignore[override]
        """True, unless a user's subclass overrides a method that gives the rows."""
        methods = ("__len__", "fetch", "lengths")
        return all(getattr(type(self), m) is getattr(RowWise, m) for m in methods)

    def __iter__(self) -> Iterator[Sample]:
        if not self.traits.unsized:
            return super().__iter__()
        return (finish(self, [t], self.epoch)[0] for t in pull(self, self.epoch))

    def within_limits(
        self: SomeFacade, max_positions: MaxPositions, max_tokens: int | None = None
    ) -> SomeFacade:
        """Return a copy that is mixed from the rows within the limits alone.

        The shares then hold for the rows that are trained on. The dataset itself is
        returned if no row is too long, or if it makes only whole passes: those keep
        their indices, and the caller leaves out the long rows.
        """
        limit = (max_positions, max_tokens)
        if limit == self._limit or not self.commutes:
            return self
        if mix_kind(self) == MixKind.PASSES:
            return self
        with errors_from(f"within the length limit of {max_positions or max_tokens}"):
            inner = within(self._unlimited, *limit)
        if inner is self.inner:
            return self
        limited = self.copy_with([inner])
        limited._limit = limit
        return limited

    def limit_lengths(
        self, max_positions: MaxPositions, max_tokens: int | None = None
    ) -> None:
        """Do ``within_limits`` in place, as fairseq's own iterator requires."""
        limited = self.within_limits(max_positions, max_tokens)
        if limited is not self:
            self._adopt([limited.inner])
        self._limit = (max_positions, max_tokens)

    def filter_indices_by_size(
        self, indices: Iterable[int], max_sizes: MaxPositions
    ) -> tuple[np.ndarray, list[int]]:
        """Drop long rows. A weighted mix draws its whole epoch again, without them."""
        rows = self._checked(indices)
        if self.traits.unsized or len(rows) != len(self) or not self.commutes:
            return super().filter_indices_by_size(rows, max_sizes)
        if mix_kind(self) != MixKind.WEIGHTS:
            # A `join` takes fewer rows, so that its first row need not be dropped.
            test = partial(too_long, max_positions=max_sizes)
            if (inner := limit_joins(self._unlimited, test)) is not self._unlimited:
                self._adopt([inner])
            return super().filter_indices_by_size(rows, max_sizes)
        before = self.inner
        kept, rejected = super().filter_indices_by_size(rows, max_sizes)
        # Also if this epoch drew no long row, since a later epoch may.
        self.limit_lengths(max_sizes)
        if self.inner is not before:
            self.enter_epoch(self.epoch)
            kept, _ = super().filter_indices_by_size(self.ordered_indices(), max_sizes)
        return kept, rejected
