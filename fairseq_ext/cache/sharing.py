"""How processes share a cold cache, with no messages between them.

Every process goes through the same jobs. It skips the entries that another process is
building, and comes back at the end to wait for them. The cache's locks are the only
coordination.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class CacheMode(enum.Enum):
    """What to do about an entry that is not in the cache."""

    #: Raise ``NotReadyError``.
    LOOK = 0
    #: Build it, or raise ``NotReadyError`` if another process is building it.
    TRY = 1
    #: Build it, or wait for the process that is building it.
    WAIT = 2


class NotReadyError(Exception):
    """An entry is missing, and the caller asked not to wait for it."""


current_mode = ContextVar("cache_mode", default=CacheMode.WAIT)


@contextlib.contextmanager
def cache_mode(mode: CacheMode) -> Iterator[None]:
    token = current_mode.set(mode)
    try:
        yield
    finally:
        current_mode.reset(token)


def shared_map(job: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return ``job(item)`` for each item, sharing the work with other processes.

    A job that meets a locked entry is run again later, so it must be safe to repeat.
    Jobs may call this function themselves.
    """
    items = list(items)
    done: dict[int, Result] = {}
    if len(items) > 1 and current_mode.get() != CacheMode.LOOK:
        with cache_mode(CacheMode.TRY):
            for number, item in enumerate(items):
                with contextlib.suppress(NotReadyError):
                    done[number] = job(item)
    return [done[n] if n in done else job(item) for n, item in enumerate(items)]
