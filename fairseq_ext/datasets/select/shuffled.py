"""A new order in each epoch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.permutation import permute
from fairseq_ext.datasets.facade import Facade, inner_view
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import Reindexed


class _Shuffle(Reindexed):
    rows_vary = True
    shuffle = True

    def __init__(self, inner: DatasetView, seed: int) -> None:
        super().__init__(inner)
        self._seed = seed

    def __len__(self) -> int:
        return len(self.inner)

    def rows(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return permute(indices, len(self), key_of("shuffle", self._seed, epoch))

    def push(self, wrap: Callable[[DatasetView], DatasetView]) -> DatasetView:
        inner = self.inner.push(wrap)
        return self if inner is self.inner else _Shuffle(inner, self._seed)

    def unshuffled(self) -> DatasetView:
        return self.inner.unshuffled()

    @property
    def mixing(self) -> str:
        return self.inner.mixing


class ShuffledDataset(Facade):
    """Every row once, in an order that follows from the seed and the epoch.

    Example:
        >>> sorted(ShuffledDataset(range(4), seed=7))
        [0, 1, 2, 3]
    """

    def __init__(self, dataset: Any, *, seed: int = 1) -> None:
        inner = inner_view(dataset)
        if not inner.sized:
            raise TypeError(
                "a dataset of unknown size cannot be shuffled whole. Give it an "
                "epoch_size, or use BatchLoader's shuffle_buffer"
            )
        super().__init__(_Shuffle(inner, seed))
