"""Saying where an error came from, in text that is safe to print."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

# Persian and Indic words are spelled with these.
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
_INPUT_ERRORS = (ValueError, TypeError, OSError, ImportError)


def printable(text: str) -> str:
    """Return a user's text with its control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in text
    )


def explained(error: Exception, where: str) -> Exception:
    """Return a copy of ``error`` with ``where`` before its message."""
    return _with_message(error, f"{printable(where)}: ", str(error))


@contextlib.contextmanager
def errors_from(where: str) -> Iterator[None]:
    """Put ``where`` before the message of any error about input."""
    try:
        yield
    except _INPUT_ERRORS as error:
        lead = f"{printable(where)}: "
        raise _with_message(error, lead, printable(str(error))) from error


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Spell out the control characters that a file's name brings into an error."""
    try:
        yield
    except _INPUT_ERRORS as error:
        if (message := printable(str(error))) == str(error):
            raise
        escaped = _with_message(error, "", message)
        raise escaped.with_traceback(error.__traceback__) from None


def _with_message(error: Exception, lead: str, message: str) -> Exception:
    """Return an error of the same class, or else of the nearest built-in one.

    A class may take other arguments than a message, as soundfile's takes a number, and
    ``StopIteration`` would silently end a loop.
    """
    if type(error) is KeyError:  # It prints its message in quotes.
        return KeyError(lead + message)
    if not isinstance(error, StopIteration):
        with contextlib.suppress(Exception):
            copy = type(error)(lead + message)
            if str(copy) == lead + message:
                return copy
    kinds = (*_INPUT_ERRORS, KeyError, MemoryError)
    kind = next((k for k in kinds if isinstance(error, k)), RuntimeError)
    return kind(f"{lead}{type(error).__name__}: {message}")
