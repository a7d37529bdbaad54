"""What a row of the part ``interfaces`` compares: ways of feeding one epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fairseq.tasks import FairseqTask

import fairseq_ext as fx


class Feed(NamedTuple):
    #: From a number of workers to an epoch's batches.
    epoch: Callable[[int], Iterable[Any]]
    rows_in: Callable[[Any], int] = lambda batch: len(batch["id"])
    workers: tuple[int, ...] = (0, 1)


#: The baseline, and ours by the name of the interface.
Feeds = tuple[Feed, dict[str, Feed]]


class Case(NamedTuple):
    name: str
    #: The size of the large input, which the baseline feeds in a second or two.
    rows: int
    make: Callable[[Path, int], Feeds]


def by_task(task: Any, dataset: Any, max_tokens: int) -> Feed:
    def epoch(workers: int) -> Iterable[Any]:
        iterator = task.get_batch_iterator(
            dataset,
            max_tokens=max_tokens,
            num_workers=workers,
            epoch=1 + workers,  # So that no plan is used twice.
            disable_iterator_cache=True,
        )
        steps = iterator.next_epoch_itr()
        yield from steps
        # Left to the garbage collector, stock's workers take five seconds to end.
        if hasattr(steps._itr, "_shutdown_workers"):
            steps._itr._shutdown_workers()

    return Feed(epoch)


def by_fairseq(dataset: Any, max_tokens: int) -> Feed:
    return by_task(FairseqTask(None), dataset, max_tokens)


def by_each_interface(task: Any, dataset: Any, max_tokens: int) -> dict[str, Feed]:
    def loaded(workers: int) -> Iterable[Any]:
        return fx.BatchLoader(
            dataset, max_tokens=max_tokens, seed=1, num_workers=workers
        )

    return {
        "our iterator": by_task(task, dataset, max_tokens),
        "fairseq's iterator": by_fairseq(dataset, max_tokens),
        "BatchLoader": Feed(loaded),
    }
