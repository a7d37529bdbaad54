"""Saying where an error came from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


def explained(error: Exception, where: str) -> Exception:
    """Return a copy of ``error`` with ``where`` before its message.

    It is a ``RuntimeError`` if the error's own type takes other arguments, or is
    ``StopIteration``, which would silently end a loop.
    """
    message = f"{where}: {error}"
    if not isinstance(error, StopIteration):
        with contextlib.suppress(Exception):
            return type(error)(message)
    return RuntimeError(f"{where}: {type(error).__name__}: {error}")


@contextlib.contextmanager
def errors_from(where: str) -> Iterator[None]:
    """Put ``where`` before the message of any error about input."""
    try:
        yield
    except (ValueError, TypeError, OSError, ImportError) as error:
        raise explained(error, where) from error
