"""Giving a dataset its ``collater``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fairseq_ext.datasets.facade import Facade, inner_view
from fairseq_ext.datasets.foreign.layouts import layout_of
from fairseq_ext.datasets.view import Collator, DatasetView, Ticket, positions_of
from fairseq_ext.datasets.wrapper import RowWise
from fairseq_ext.samples.padding import pad_collate
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Rows, Samples, with_ids
from fairseq_ext.samples.trees import private_copy


class _BoundCollator:
    """A collate function with its arguments."""

    def __init__(
        self, function: Collator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._call = Portable((function, tuple(args), dict(kwargs)))
        #: Ready collators read columns, and give fairseq's layouts, which have ids.
        self.is_ready = hasattr(function, "layout")
        self.reads_rows = self.is_ready or function is pad_collate

    @property
    def layout(self) -> dict[str, Any]:
        function, args, kwargs = self._call.value
        return {**layout_of(function), "arguments": (args, kwargs)}

    def __call__(self, samples: Samples, **extra_args: Any) -> Any:
        function, args, kwargs = self._call.value
        if not self.reads_rows:
            # A user's function may sort its list, or edit the samples, in place.
            is_fresh = isinstance(samples, Rows)
            samples = list(samples) if is_fresh else private_copy(list(samples))
        return function(samples, *args, **{**kwargs, **extra_args})


class Collated(RowWise):
    """``inner`` with another collator."""

    def __init__(self, inner: DatasetView, function: Collator) -> None:
        super().__init__(inner)
        if not isinstance(function, _BoundCollator):
            function = _BoundCollator(function, (), {})
        self._collator = function
        self.columnar = inner.columnar and function.reads_rows

    def _over(self, inner: DatasetView, number: int) -> DatasetView:
        return Collated(inner, self._collator)

    @property
    def collator(self) -> Collator:
        return self._collator

    def _numbered(self, samples: Samples, indices: np.ndarray) -> Samples:
        if self._collator.is_ready:
            return with_ids(samples, indices, add=True)
        return samples

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return self._numbered(self.inner.fetch(indices, epoch), indices)

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        return self._numbered(self.inner.finish(tickets, epoch), positions_of(tickets))


class CollatingDataset(Facade):
    """A dataset whose ``collater`` is ``collate_fn(samples, *fn_args, **fn_kwargs)``.

    The default is torch's collation with ragged fields padded; it takes ``pad_value``
    (0) and ``left_pad`` in ``fn_kwargs``. An empty batch is ``{}``, and never reaches
    ``collate_fn``.

    Example:
        >>> import torch
        >>> rows = CollatingDataset([torch.tensor([4, 5]), torch.tensor([6])])
        >>> rows.collater([rows[0], rows[1]]).tolist()
        [[4, 5], [6, 0]]
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Collator | None = None,
        *,
        fn_args: Sequence[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be callable, not {collate_fn!r}")
        function = pad_collate if collate_fn is None else collate_fn
        collator = _BoundCollator(function, fn_args or (), fn_kwargs or {})
        super().__init__(Collated(inner_view(dataset), collator))


DatasetView._wrappers["collate"] = CollatingDataset
