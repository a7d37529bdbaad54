"""Keeping the ranks in step: they wait and stop together, and run the same epoch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from fairseq.distributed import utils as distributed_utils

from fairseq_ext.core.hashing import key_of
from fairseq_ext.resume.changes import differences, listed

#: How long a rank waits for one that is filling its cache.
_PATIENCE = timedelta(days=2)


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


@contextlib.contextmanager
def together(world_size: int, work: str) -> Iterator[bool]:
    """Leave the block when every rank has done so, and raise on all if any has raised.

    It yields whether this is the first rank. ``work`` names the block, and must be new
    in each use.
    """
    is_running = world_size > 1 and dist.is_available() and dist.is_initialized()
    if not is_running or dist.get_world_size() != world_size:
        yield True
        return
    try:
        yield dist.get_rank() == 0
    except Exception as error:
        _faults_of_all(str(error) or repr(error), work)
        raise
    for rank, fault in enumerate(_faults_of_all(None, work)):
        if fault is not None:
            raise ValueError(f"rank {rank} has stopped: {fault}")


def _faults_of_all(own: str | None, work: str) -> list[str | None]:
    # A collective would give up after NCCL's ten minutes. So the ranks first meet in
    # the store that they were started with, where we choose how long to wait.
    store, world_size = (
        dist.distributed_c10d._get_default_store(),
        dist.get_world_size(),
    )
    key = f"fairseq_ext/{work}"
    if store.add(f"{key}/arrived", 1) >= world_size:
        store.set(f"{key}/done", "yes")
    store.wait([f"{key}/done"], _PATIENCE)
    faults: list[str | None] = [None] * world_size
    dist.all_gather_object(faults, own)
    return faults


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
