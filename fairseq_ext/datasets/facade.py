"""The base of the public datasets that may hold a mix."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fairseq_ext.core.errors import errors_from
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.datasets.select.criteria import within
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import Wrapper


class Facade(Wrapper):
    """A public name for ``inner``, which it can swap for one within a length limit."""

    def __init__(self, inner: DatasetView) -> None:
        super().__init__(inner)
        self._unlimited = inner
        self._limit: tuple[Any, Any] = (None, None)

    @property
    def _is_transparent(self) -> bool:
        cls = type(self)
        methods = ("__len__", "fetch", "lengths")
        return all(getattr(cls, name) is getattr(Wrapper, name) for name in methods)

    def push(self, wrap: Callable[[DatasetView], DatasetView]) -> DatasetView:
        return self.inner.push(wrap) if self._is_transparent else wrap(self)

    def limit_lengths(self, max_positions: Any, max_tokens: int | None = None) -> None:
        """Mix again, in place, from the rows within the limits, so shares still hold.

        Whole passes need no such help, and keep their indices.
        """
        limit = (max_positions, max_tokens)
        if limit == self._limit or self.mixing == "passes" or not self._is_transparent:
            return
        with errors_from(f"within the length limit of {max_positions or max_tokens}"):
            inner = within(self._unlimited, *limit)
        self.inner, self._limit = inner, limit
        for derived in ("columnar", "keeps_workers", "_moments"):
            self.__dict__.pop(derived, None)

    def filter_indices_by_size(
        self, indices: Iterable[int], max_sizes: Any
    ) -> tuple[np.ndarray, list[int]]:
        """Drop long rows. A weighted mix draws its whole epoch again, without them."""
        rows = self._checked(indices)
        kept, rejected = super().filter_indices_by_size(rows, max_sizes)
        if self.mixing == "weights" and len(rows) == len(self):
            before = self.inner
            # Even if this epoch drew no long row: a later one would change the mix.
            self.limit_lengths(max_sizes)
            if self.inner is not before:
                self.enter_epoch(self.epoch)
                kept, _ = super().filter_indices_by_size(
                    self.ordered_indices(), max_sizes
                )
        return kept, rejected


def inner_view(dataset: Any) -> DatasetView:
    """Return ``as_view(dataset)``, without a facade that adds nothing."""
    view = as_view(dataset)
    if isinstance(view, Facade) and view._is_transparent:
        return view.inner if view.shuffle == view.inner.shuffle else view
    return view
