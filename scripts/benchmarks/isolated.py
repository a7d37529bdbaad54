"""Running a piece of work in a new process, whose time and memory are its alone."""

from __future__ import annotations

import logging
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pyarrow


class Measured(NamedTuple):
    """The cost of the work once its imports are done. Memory is in bytes."""

    result: Any
    seconds: float
    cpu_seconds: float
    before: int
    peak: int


def _private_bytes(process: psutil.Process) -> int:
    """Pages of mapped files are left out: the kernel drops them when it needs to."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _begin(work: Callable[[], Any], cache: Path) -> int:
    """Unpickling ``work`` has imported its modules."""
    os.environ["FAIRSEQ_EXT_CACHE"] = str(cache)
    logging.disable(logging.WARNING)
    pyarrow.array([0])  # Arrow imports pandas, if it is installed, at its first array.
    return os.getpid()


def _timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    start, cpu = time.perf_counter(), time.process_time()
    return work(), time.perf_counter() - start, time.process_time() - cpu


def measure(work: Callable[[], Any], cache: Path) -> Measured:
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["fairseq", "pandas"])
    with ProcessPoolExecutor(1, server) as pool:
        process = psutil.Process(pool.submit(_begin, work, cache).result())
        before = peak = _private_bytes(process)
        running = pool.submit(_timed, work)
        while not wait([running], 0.01).done:
            peak = max(peak, _private_bytes(process))
        return Measured(*running.result(), before, peak)
