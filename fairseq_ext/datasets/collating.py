"""Giving a dataset its ``collater``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.corpus.foreign.layouts import layout_of
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.samples.joint import can_join
from fairseq_ext.samples.padding import Collator, makes_joint_batches, pad_collate
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Samples, with_ids
from fairseq_ext.samples.trees import private_copy


class _BoundCollator:
    """A collate function with its arguments."""

    def __init__(
        self, function: Collator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._call = Portable((function, tuple(args), dict(kwargs)))
        #: Whether it is one of our ready-made collators, for fairseq's batch layouts.
        self.is_ready = hasattr(function, "layout")
        self.is_default = function is pad_collate
        #: Whether it takes ``Rows`` as they are, and leaves them unchanged.
        self.reads_rows = self.is_ready or self.is_default

    @property
    def layout(self) -> dict[str, Any]:
        function, args, kwargs = self._call.value
        return {**layout_of(function), "arguments": (args, kwargs)}

    def joins(self, samples: Samples) -> bool:
        return makes_joint_batches(self._call.value[0], samples)

    def __call__(self, samples: Samples, **extra_args: Any) -> Any:
        function, args, kwargs = self._call.value
        if not self.reads_rows:
            # A user's function may sort its list, or edit the samples, in place.
            # Arrays make new samples as they are read, so those need no copy.
            is_fresh = can_join(samples)
            samples = list(samples) if is_fresh else private_copy(list(samples))
        return function(samples, *args, **{**kwargs, **extra_args})


class Collating(Transform):
    """Sets the collator. For fairseq's batch layouts, it gives each sample an id."""

    changes_lengths = False

    def __init__(
        self,
        function: Collator,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.collator = bound = _BoundCollator(function, args or (), kwargs or {})
        self.runs_user_code, self.adds_ids = not bound.reads_rows, bound.is_ready

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        return with_ids(samples, rows, add=True) if self.adds_ids else samples


class CollatingDataset(Composed):
    """A dataset whose ``collater`` is ``collate_fn(samples, *fn_args, **fn_kwargs)``.

    The default is torch's collation with ragged fields padded; it takes ``pad_value``
    (the dictionary's for a ``TextDataset``, else 0) and ``left_pad`` in ``fn_kwargs``.
    An empty batch is ``{}``, and never reaches ``collate_fn``.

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
        collating = Collating(function, fn_args, fn_kwargs)
        super().__init__(as_corpus(dataset).mapped(collating))
