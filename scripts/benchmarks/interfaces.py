"""Every task and public dataset, through each interface, beside its baseline.

A figure is rows for each second of CPU, that of workers included, over a whole epoch
with its planning. A row has four: a small and a large input, with 0 and 1 workers.
"""

from __future__ import annotations

import gc
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from . import dataset_cases, setups, task_cases
from .cases import Case, Feed

#: A small input is this many times smaller than a case's large one.
SMALLER = 20


def _cpu_seconds() -> float:
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    running = (sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return time.process_time() + ended.ru_utime + ended.ru_stime + sum(running)


def _rows_per_second(epoch: Callable[[], Iterable[Any]], feed: Feed) -> float:
    gc.collect()
    start = _cpu_seconds()
    rows = sum(map(feed.rows_in, epoch()))
    return rows / (_cpu_seconds() - start)


def _speeds(feed: Feed) -> list[float]:
    return [_rows_per_second(partial(feed.epoch, n), feed) for n in feed.workers]


def _listed(values: Iterable[float], form: str) -> str:
    return "; ".join(map(form.format, values))


def _compared(case: Case, folder: Path, scale: float) -> Iterator[setups.Row]:
    theirs: list[float] = []
    ours: dict[str, list[float]] = {}
    for size in (case.rows // SMALLER, case.rows):
        baseline, feeds = case.make(folder, max(int(size * scale), 12))
        theirs += _speeds(baseline)
        for interface, feed in feeds.items():
            ours.setdefault(interface, []).extend(_speeds(feed))
    for interface, speeds in ours.items():
        ratios = (own / other for own, other in zip(speeds, theirs, strict=True))
        yield (
            f"{case.name}, {interface}",
            f"{_listed(theirs, '{:,.0f}')} rows/s",
            f"{_listed(speeds, '{:,.0f}')} rows/s",
            _listed(ratios, "{:.2f}x"),
        )


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    gc.freeze()  # So that a collection does not go through all of torch.
    try:
        for case in (*task_cases.CASES, *dataset_cases.CASES):
            yield from _compared(case, folder, scale)
    finally:
        gc.unfreeze()
