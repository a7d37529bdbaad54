"""The base of the public datasets, each a name for the dataset that does the work."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fairseq_ext.core.errors import errors_from
from fairseq_ext.datasets.streaming import finish, pull
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.walks import MixKind, mix_kind
from fairseq_ext.datasets.wrapper import RowWise
from fairseq_ext.samples.rows import Sample


class Facade(RowWise):
    """A public name for ``inner``, which it can swap for one within a length limit."""

    def __init__(self, inner: DatasetView) -> None:
        super().__init__(inner)
        self._unlimited = inner
        self._limit: tuple[Any, Any] = (None, None)

    @property
    def commutes(self) -> bool:  # type: ignore[override]
        """It is nothing but a name, unless a user's subclass changes the rows."""
        methods = ("__len__", "fetch", "lengths")
        return all(getattr(type(self), m) is getattr(RowWise, m) for m in methods)

    def __iter__(self) -> Iterator[Sample]:
        if not self.traits.unsized:
            return super().__iter__()
        return (finish(self, [t], self.epoch)[0] for t in pull(self, self.epoch))

    def limit_lengths(self, max_positions: Any, max_tokens: int | None = None) -> None:
        """Mix again, in place, from the rows within the limits, so shares still hold.

        Whole passes need no such help, and keep their indices.
        """
        limit = (max_positions, max_tokens)
        if limit != self._limit and self.commutes and mix_kind(self) != MixKind.PASSES:
            where = f"within the length limit of {max_positions or max_tokens}"
            with errors_from(where):
                self._adopt([self._later["within"](self._unlimited, *limit)])
            self._limit = limit

    def filter_indices_by_size(
        self, indices: Iterable[int], max_sizes: Any
    ) -> tuple[np.ndarray, list[int]]:
        """Drop long rows. A weighted mix draws its whole epoch again, without them."""
        rows, before = self._checked(indices), self.inner
        kept, rejected = super().filter_indices_by_size(rows, max_sizes)
        if mix_kind(self) == MixKind.WEIGHTS and len(rows) == len(self):
            # Even if this epoch drew no long row: a later one would change the mix.
            self.limit_lengths(max_sizes)
        if self.inner is not before:
            self.enter_epoch(self.epoch)
            kept, _ = super().filter_indices_by_size(self.ordered_indices(), max_sizes)
        return kept, rejected
