"""How stock fairseq plans an epoch."""

from __future__ import annotations

from argparse import Namespace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import FairseqDataset, data_utils
from fairseq.tasks import FairseqTask
from fairseq.utils import resolve_max_positions

from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.planning.plan import Plan, Request


class StockHabits(NamedTuple):
    """The ways in which fairseq's variants differ."""

    #: The number that fairseq adds to ``--seed`` to order the rows of epoch 1.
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
    """Find out how the installed fairseq plans, by having it plan three rows."""
    probe = _Probe()
    iterator = FairseqTask(Namespace()).get_batch_iterator(
        probe, max_sentences=2, required_batch_size_multiple=2, seed=0
    )
    return StockHabits(probe.seed, len(iterator) == 1)


def plan_by_hooks(task: Any, dataset: Any, request: Request, epoch: int) -> Plan:
    """Plan with the dataset's own ``ordered_indices`` and ``batch_by_size``."""
    seed = request.stock_seed
    with data_utils.numpy_seed(request.seed + epoch - 1 if seed is None else seed):
        indices = np.asarray(dataset.ordered_indices(), np.int64)
    size = len(indices)
    if request.max_positions is not None:
        limit = resolve_max_positions(request.max_positions, request.max_tokens)
        skips = request.skips_long_rows
        indices = task.filter_indices_by_size(indices, dataset, limit, skips)
    batches = []
    if len(indices):
        batches = dataset.batch_by_size(
            indices,
            max_tokens=request.max_tokens,
            max_sentences=request.max_rows,
            required_batch_size_multiple=request.row_multiple,
        )
    parts = [np.asarray(batch, np.int64) for batch in batches if len(batch)]
    rest = indices[sum(map(len, parts)) :]
    if len(rest) and np.array_equal(np.concatenate([*parts, rest]), indices):
        parts.append(rest)  # fairseq's main branch drops an odd last batch.
    indices = np.concatenate([indices[:0], *parts])
    counts = np.array([[len(indices), 0, size - len(indices), 0]])
    bounds = offsets_of([len(part) for part in parts])
    return Plan(epoch, indices, bounds, counts)
