"""An ordered map over all cores that holds only a few items at a time."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# One process does all the reading and writing, and cannot keep more workers busy.
_MAX_WORKERS = 32
#: In a forked worker, the function to apply.
_inherited: Callable[[Any], Any]


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def ordered_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    holds_gil: bool,
    workers: int | None = None,
) -> Generator[Result, None, None]:
    """Yield ``function(item)`` for each item, in order.

    Work that holds the GIL goes to forked processes, which need no pickle of the
    function and no second import of torch. Where forking is unsafe or not allowed,
    it stays on one core.
    """
    items = iter(items)
    head = list(
        itertools.islice(items, workers or min(available_cores(), _MAX_WORKERS))
    )
    workers, items = len(head), itertools.chain(head, items)
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if workers < 2 or (holds_gil and not can_fork):
        yield from map(function, items)
        return
    pool: Executor
    if holds_gil:
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, context, _start, (function, os.getpid()))
        function = _call
    else:
        pool = ThreadPoolExecutor(workers)
    running: deque[Future[Result]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > workers + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool:
        raise ChildProcessError(
            "a process that was tokenising or changing text was killed, or crashed. "
            "Most often memory has run out: give the job more, or fewer cores"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _inherited
    _inherited = function
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    # An orphan would wait for work for ever, holding the cache lock it inherited.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _call(item: Any) -> Any:
    return _inherited(item)
