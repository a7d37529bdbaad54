"""How processes share a cold cache, with no messages between them.

Each goes through the same jobs, passes over those that another has in hand, and then
comes back to wait for them. The cache's locks are all the coordination there is.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Patience(enum.IntEnum):
    """What to do about an entry that is not in the cache."""

    #: Nothing.
    LOOK = 0
    #: Build it, unless another process is doing so.
    TRY = 1
    #: Build it, or wait for the process that is.
    WAIT = 2


class NotReadyError(Exception):
    """An entry is missing, and the caller asked not to wait for it."""


patience = ContextVar("patience", default=Patience.WAIT)


@contextlib.contextmanager
def with_patience(level: Patience) -> Iterator[None]:
    token = patience.set(level)
    try:
        yield
    finally:
        patience.reset(token)


def shared_map(job: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return ``job(item)`` for each item. A job may be begun twice, and may nest."""
    items = list(items)
    done: dict[int, Result] = {}
    if len(items) > 1 and patience.get() != Patience.LOOK:
        with with_patience(Patience.TRY):
            for number, item in enumerate(items):
                with contextlib.suppress(NotReadyError):
                    done[number] = job(item)
    return [done[n] if n in done else job(item) for n, item in enumerate(items)]
