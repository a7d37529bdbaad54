"""A billion rows, and what a spawned worker is sent."""

from __future__ import annotations

import logging
import multiprocessing
import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from . import setups

ROWS = 10_000_000


def _private_megabytes() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


def _billion(
    folders: list[Path], epoch_size: int, weight_by: str, last: int
) -> dict[str, Any]:
    logging.disable(logging.WARNING)
    peaks, done = [_private_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peaks.append(_private_megabytes())

    threading.Thread(target=watch).start()
    try:
        load, task = setups.timed(
            partial(
                setups.ours, folders * 100, epoch_size=epoch_size, weight_by=weight_by
            )
        )
        epochs = [
            setups.timed(partial(setups.plan, task, epoch=e))[0]
            for e in (1, 2, 3, last)
        ]
    finally:
        done.set()
    return {"first": load + epochs[0], "later": max(epochs[1:]), "peaks": peaks}


def _pickled(task: Any) -> tuple[str, float]:
    setups.plan(task)
    dataset = task.dataset("train")
    blob = pickle.dumps(dataset)
    # Stock's pair dataset carries its dictionary; ours carry none.
    size = len(blob) - len(pickle.dumps(vars(dataset).get("src_dict")))
    seconds, _ = setups.timed(lambda: pickle.loads(blob))
    return f"{size / 1e6:.3f} MB, loads in {seconds:.3f} s", size


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    rows, last = int(ROWS * scale), max(4, int(5000 * scale))
    folders = setups.corpora(folder, 1, rows, tokens=False)
    small = setups.stock(setups.corpora(folder, 1, rows // 5, tokens=False))
    slow = min(setups.timed(partial(setups.plan, small))[0] for _ in range(3))
    for weight_by in ("rows", "tokens"):
        # In a new process, whose memory is this work's alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(_billion, folders, rows // 10, weight_by, last).result()
        yield (
            f"{100 * rows:,} rows by {weight_by}, epoch_size {rows // 10:,}: "
            f"slowest of epochs 2, 3 and {last:,} (stock: {rows // 5:,} rows)",
            f"{slow:.2f} s",
            f"{found['later']:.2f} s",
            f"{slow / found['later']:.1f}x",
        )
        yield "Its set-up, statistics and epoch 1", "", f"{found['first']:.2f} s", ""
        start, peak = found["peaks"][0], max(found["peaks"])
        yield (
            "Its peak private memory",
            "",
            f"{peak:.0f} MB, {start:.0f} of it imports",
            "",
        )
    folders = setups.corpora(folder, setups.counts(scale)[-1], rows, tokens=False)
    theirs = _pickled(setups.stock(folders))
    own = _pickled(setups.ours(folders, {"ratio": 0.5, "filter": {"max_length": 60}}))
    work = f"Pickled for a worker: {rows:,} pairs, {len(folders)} filtered corpora"
    yield work, theirs[0], own[0], f"{theirs[1] / own[1]:,.0f}x"
