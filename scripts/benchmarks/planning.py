"""Planning an epoch: from the loaded dataset to an iterator that is ready."""

from __future__ import annotations

import itertools
import statistics
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fairseq import data

from . import setups

ROWS = 10_000_000


def _seconds(make: Callable[[], Any], runs: int) -> float:
    """Each run has a new task, so that one-off statistics are paid for."""
    return statistics.median(
        setups.timed(partial(setups.plan, make()))[0] for _ in range(runs)
    )


def _peak(task: Any) -> int:
    tracemalloc.start()
    setups.plan(task)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _sampled(folders: list[Path]) -> Any:
    task = setups.stock(folders[:1])
    members = [setups.pairs(task, [folder]) for folder in folders]
    weights = list(range(1, len(folders) + 1))
    size = sum(map(len, members))
    task.datasets["train"] = data.SampledMultiDataset(
        members, weights, virtual_size=size
    )
    return task


def _row(work: str, slow: float, fast: float) -> setups.Row:
    return work, f"{slow:.2f} s", f"{fast:.2f} s", f"{slow / fast:.1f}x"


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    rows = int(ROWS * scale)
    for count in setups.counts(scale):
        folders = setups.corpora(folder, count, rows, tokens=False)
        work = f"Plan {rows:,} pairs, {count} corpora"
        slow = _seconds(partial(setups.stock, folders), 3)
        yield _row(
            f"{work}, whole ratios", slow, _seconds(partial(setups.ours, folders), 5)
        )
        ratios = zip(folders, itertools.cycle([0.25, 1.5, 1.25]))
        nodes = {f.name: {"binarized": str(f), "ratio": ratio} for f, ratio in ratios}
        seconds = _seconds(partial(setups.ours, folders, corpora=nodes), 5)
        yield _row(f"{work}, ratios 0.25, 1.5 and 1.25", slow, seconds)
        # The dearest case: all but a few rows are drawn through the permutation.
        fractional = partial(setups.ours, folders, {"ratio": 0.9999})
        yield _row(f"{work}, ratio 0.9999", slow, _seconds(fractional, 5))
        theirs, own = _peak(setups.stock(folders)) / rows, _peak(fractional()) / rows
        yield (
            "Its peak memory",
            f"{theirs:.0f} bytes a row",
            f"{own:.0f} bytes a row",
            "",
        )
    folders = setups.corpora(folder, 3, rows, tokens=False)
    nodes = {
        str(n): {"binarized": str(f), "weight": n + 1} for n, f in enumerate(folders)
    }
    yield _row(
        f"Plan {rows:,} pairs, 3 corpora, weights (stock: SampledMultiDataset)",
        _seconds(partial(_sampled, folders), 1),
        _seconds(partial(setups.ours, folders, corpora=nodes), 3),
    )
    folders = setups.corpora(folder, 3, rows // 10)
    noisy = partial(setups.ours, folders, {"map": [{"word_dropout": 0.1}]})
    yield _row(
        f"Plan {rows // 10:,} pairs, word dropout on all (stock: no noise)",
        _seconds(partial(setups.stock, folders), 3),
        _seconds(noisy, 3),
    )
