"""A new order in each epoch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.permutation import permute
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import sized_corpus
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.routed import Parts, Routed
from fairseq_ext.corpus.traits import NEW_ROWS
from fairseq_ext.corpus.view import DatasetView


class _Shuffle(Routed):
    own_traits = NEW_ROWS
    passes_steps_down = True
    shuffle = True

    def __init__(self, corpus: DatasetView, seed: int) -> None:
        self.children, self.mix_kind, self._seed = (corpus,), corpus.mix_kind, seed

    def with_children(self, children: Sequence[DatasetView]) -> DatasetView:
        return _Shuffle(children[0], self._seed)

    def in_fixed_order(self) -> DatasetView:
        return self.children[0].in_fixed_order()

    def __len__(self) -> int:
        return len(self.children[0])

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        key = key_of("shuffle", self._seed, epoch)
        return [(0, permute(indices, len(self), key))], None


class ShuffledDataset(Composed):
    """Every row once, in an order that follows from the seed and the epoch.

    Example:
        >>> sorted(ShuffledDataset(range(4), seed=7))
        [0, 1, 2, 3]
    """

    def __init__(self, dataset: Any, *, seed: int = 1) -> None:
        super().__init__(Corpus(_Shuffle(sized_corpus(dataset), seed)))
