"""How the installed fairseq plans, found by asking it: its variants differ."""

from __future__ import annotations

from argparse import Namespace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import FairseqDataset
from fairseq.tasks import FairseqTask


class StockHabits(NamedTuple):
    #: What it adds to ``--seed`` to order the rows of epoch 1.
    seed_offset: int
    #: Whether it drops a last batch that misses ``--required-batch-size-multiple``.
    drops_odd_batch: bool


class _Probe(FairseqDataset):
    seed = 0

    def __len__(self) -> int:
        return 3

    def ordered_indices(self) -> np.ndarray:
        state: Any = np.random.get_state()
        self.seed = int(state[1][0])  # A freshly seeded state starts with its seed.
        return np.arange(3)

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        return np.ones(len(indices), np.int64)


@cache
def stock_habits() -> StockHabits:
    probe = _Probe()
    iterator = FairseqTask(Namespace()).get_batch_iterator(
        probe, max_sentences=2, required_batch_size_multiple=2, seed=0
    )
    return StockHabits(probe.seed, len(iterator) == 1)
