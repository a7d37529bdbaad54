"""A new order in each epoch."""

from typing import Any

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.permutation import permute
from fairseq_ext.corpus.routed import Wrapper
from fairseq_ext.corpus.traits import NEW_ROWS
from fairseq_ext.datasets.facade import Facade


class Shuffle(Wrapper):
    """The dataset behind ``ShuffledDataset``."""

    own_traits = NEW_ROWS
    commutes = True
    shuffle = True
    drop_reason = None
    with_children = Wrapper.copy_with

    def __init__(self, dataset: Any, seed: int) -> None:
        super().__init__(dataset)
        self._seed = seed

    def __len__(self) -> int:
        return len(self.inner)

    def route(self, indices: np.ndarray, epoch: int) -> tuple[int, np.ndarray]:
        return 0, permute(indices, len(self), key_of("shuffle", self._seed, epoch))


class ShuffledDataset(Facade):
    """Every row once, in an order that follows from the seed and the epoch.

    Example:
        >>> sorted(ShuffledDataset(range(4), seed=7))
        [0, 1, 2, 3]
    """

    def __init__(self, dataset: Any, *, seed: int = 1) -> None:
        super().__init__(Shuffle(dataset, seed))
