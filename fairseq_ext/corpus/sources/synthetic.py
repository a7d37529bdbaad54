"""Samples made from a description."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from fairseq_ext.core.lengths import BARE, Lengths, longest
from fairseq_ext.core.rules import count
from fairseq_ext.corpus.streaming import UNKNOWN_SIZE
from fairseq_ext.corpus.traits import NEW_ROWS, Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Samples, with_ids
from fairseq_ext.samples.trees import leaves, map_leaves, measure


class Generated(DatasetView):
    """Rows that are computed from their number.

    There are ``num_samples`` of them, or no end. With ``epoch_size``, each epoch has
    the next so many.
    """

    def __init__(self, num_samples: int | None, epoch_size: int | None) -> None:
        self.num_samples = self.epoch_size = None
        if num_samples is not None:
            self.num_samples = count(num_samples, "the number of samples")
        if epoch_size is not None:
            self.epoch_size = count(epoch_size, "epoch_size")
        self.own_traits |= Traits(unsized=not (self.num_samples or self.epoch_size))
        if self.epoch_size not in (None, self.num_samples):
            self.own_traits |= NEW_ROWS

    def __len__(self) -> int:
        rows = self.epoch_size or self.num_samples
        if rows is None:
            raise TypeError(UNKNOWN_SIZE.format("endless dataset"))
        return rows

    def _numbers(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        """Return the numbers of the rows that an epoch has at ``indices``."""
        numbers = indices + (epoch - 1) * (self.epoch_size or 0)
        wraps = self.epoch_size and self.num_samples
        return numbers % self.num_samples if wraps else numbers


class SyntheticDataset(Generated):
    """Samples shaped like ``sample_spec``.

    Args:
        sample_spec: A tree of lists, tuples and dicts. Its tensors are cloned for
            each sample, and its callables are called with the sample's index.
        num_samples: How many there are. Without it they never end.
        epoch_size: Makes each epoch the next so many samples.
        lengths: Saves making every sample to measure it: a number, a sequence with
            one for each sample, a function of the index, or a dict of these by field.

    Example:
        >>> SyntheticDataset({"x": torch.zeros(2), "y": lambda i: i * i}, 5)[3]
        {'x': tensor([0., 0.]), 'y': 9}
    """

    def __init__(
        self,
        sample_spec: Any,
        num_samples: int | None = None,
        *,
        epoch_size: int | None = None,
        lengths: Any = None,
    ) -> None:
        found = list(leaves(sample_spec))
        if not found:
            raise ValueError("sample_spec is empty. Give it a tensor or a callable")
        for path, leaf in found:
            if not isinstance(leaf, torch.Tensor) and not callable(leaf):
                raise ValueError(
                    f"sample_spec holds {leaf!r} at {path or 'its root'}, but its "
                    "leaves must be tensors, or callables of the index"
                )
        super().__init__(num_samples, epoch_size)
        self._spec = Portable(map_leaves(partial(_made, None), sample_spec))
        self._is_declared = lengths is not None
        if lengths is None and not any(callable(leaf) for _, leaf in found):
            lengths = {f: int(n[0]) for f, n in measure([sample_spec]).items()}
        self._lengths = Portable(lengths)
        self._is_planned = False

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        spec, numbers = self._spec.value, self._numbers(indices, epoch).tolist()
        samples = [map_leaves(partial(_made, number), spec) for number in numbers]
        if self._is_planned and self._is_declared and samples:
            true = longest(measure(samples))
            declared = longest(self.lengths(indices, epoch))
            for row in np.flatnonzero(true > declared):
                raise ValueError(
                    f"synthetic sample {indices[row]} has length {true[row]}, but "
                    f"`lengths` says {declared[row]}. Correct it, or leave it out"
                )
        return with_ids(samples, indices) if self.traits.rows_vary else samples

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        if self._lengths.value is None:
            return super().lengths(indices, epoch)
        self._is_planned = True
        return _evaluated(self._lengths.value, self._numbers(indices, epoch), BARE)


def _made(number: int | None, leaf: Any) -> Any:
    """Return a leaf's value in sample ``number``. With None, only copy tensors."""
    if not callable(leaf):
        return leaf.clone()
    return leaf if number is None else leaf(number)


def _evaluated(declared: Any, numbers: np.ndarray, field: str) -> Lengths:
    """Evaluate ``SyntheticDataset``'s ``lengths``, in any of its forms."""
    if isinstance(declared, Mapping):
        parts = [_evaluated(value, numbers, name) for name, value in declared.items()]
        return {name: column for part in parts for name, column in part.items()}
    if not callable(declared):
        table = np.asarray(declared, np.int64)
        values = table[numbers] if table.ndim else np.full(len(numbers), table)
    else:
        found = [declared(number) for number in numbers.tolist()]
        if found and isinstance(found[0], Mapping):
            return {name: np.array([f[name] for f in found]) for name in found[0]}
        values = np.array(found, np.int64)
    if values.ndim == 2:
        return {"source": values[:, 0], "target": values[:, 1]}
    return {field: values}
