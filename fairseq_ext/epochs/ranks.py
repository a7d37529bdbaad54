"""Making sure that all ranks are about to run the same epoch."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from fairseq.distributed import utils as distributed_utils

from fairseq_ext.core.hashing import key_of
from fairseq_ext.epochs.resuming import differences, listed


def are_one_job(ranks: int) -> bool:
    """Say whether the shards are the ranks of one job, and not separate jobs."""
    is_running = ranks > 1 and dist.is_available() and dist.is_initialized()
    return bool(
        is_running and distributed_utils.get_data_parallel_world_size() == ranks
    )


def gathered(value: Any, ranks: int) -> list[Any]:
    """Return the value of each rank."""
    if ranks == 1:
        return [value]
    # fairseq's all_gather_list needs a GPU.
    values = [None] * ranks
    group = distributed_utils.get_data_parallel_group()
    dist.all_gather_object(values, value, group=group)
    return values


def compare_ranks(facts: dict[str, str], ranks: int, epoch: int) -> None:
    """Raise on every rank if their facts differ. With unequal plans they would hang."""
    if not are_one_job(ranks):
        return
    keys = gathered(key_of(repr(sorted(facts.items()))), ranks)
    if len(set(keys)) > 1:
        other = next(rank for rank, key in enumerate(keys) if key != keys[0])
        everyone = gathered(facts, ranks)
        labels = ("on rank 0", f"on rank {other}")
        found = differences(everyone[0], everyone[other], labels)
        raise RuntimeError(
            f"the ranks have different plans for epoch {epoch}:{listed(found)}"
            "\nGive every rank the same recipe, data and flags, and make any "
            "`python` source or map depend only on the seed, the epoch and the index"
        )
