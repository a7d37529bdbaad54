"""Noting the files that a dataset reads, and noticing that one was written over.

A mapping shows the file's current bytes, so a run would otherwise go on reading new
tokens at the old offsets.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from fairseq_ext.core.files import full_path

#: A file up to this size is compared by checksum, so that ``touch`` is no change.
_HASHED_BYTES = 1 << 18
_collecting: ContextVar[tuple[Watch, ...]] = ContextVar("watches", default=())


class _Stamp(NamedTuple):
    inode: int
    size: int
    #: A small file's checksum, or a larger file's modification time.
    content: int


def _stamp(path: str) -> _Stamp:
    with open(path, "rb") as file:
        stat = os.fstat(file.fileno())
        is_small = stat.st_size <= _HASHED_BYTES
        content = zlib.crc32(file.read()) if is_small else stat.st_mtime_ns
    return _Stamp(stat.st_ino, stat.st_size, content)


class Watch:
    """The files that one dataset has mapped, with their state at that time."""

    def __init__(self) -> None:
        self.stamps: dict[str, _Stamp] = {}
        #: The files that it has read in other ways, with their hashes where known.
        self.read: dict[str, str | None] = {}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Record the files that ``note_mapped`` and ``note_read`` get in this block."""
        _collecting.set((*_collecting.get(), self))
        try:
            yield
        finally:
            _collecting.set(tuple(w for w in _collecting.get() if w is not self))

    def is_unchanged(self) -> bool:
        """Say whether each path still leads to the file that was mapped, as it was."""
        return all(_stamp(path) == before for path, before in self.stamps.items())

    def check(self, start_method: str | None = None) -> None:
        """Raise if a file that will still be read has changed since it was mapped.

        Args:
            start_method: That of the workers, if it is not the process's default.
        """
        # A file that was replaced stays mapped as it was, which is harmless unless
        # workers are spawned: those open the path again.
        method = start_method or multiprocessing.get_start_method(True)
        reopens = method not in (None, "fork")
        for path, before in self.stamps.items():
            try:
                now = _stamp(path)
            except FileNotFoundError:
                continue
            is_read = now.inode == before.inode or reopens
            if is_read and (now.size, now.content) != (before.size, before.content):
                raise RuntimeError(
                    f"{path} has changed since this run opened it, so the rows read "
                    "since may be garbage. Start again from the last checkpoint, which "
                    "is from before the change, and write new data to another folder"
                )


def note_mapped(path: str | os.PathLike[str]) -> None:
    """Add a file to every watch that is collecting."""
    name = os.path.abspath(path)
    if watches := [watch for watch in _collecting.get() if name not in watch.stamps]:
        stamp = _stamp(name)
        for watch in watches:
            watch.stamps[name] = stamp


def note_read(path: str | os.PathLike[str], digest: str | None = None) -> None:
    """Add a file that is not mapped to every watch that is collecting."""
    for watch in _collecting.get():
        name = full_path(path)
        watch.read[name] = digest or watch.read.get(name)


@contextlib.contextmanager
def unnoted() -> Iterator[None]:
    """Keep the files that are read in this block out of every watch."""
    token = _collecting.set(())
    try:
        yield
    finally:
        _collecting.reset(token)


@cache
def note_opened_files() -> None:
    """From now on, pass to ``note_read`` each file of data that Python opens to read.

    There is no other way to learn what fairseq's or a user's loader has read.
    """
    libraries = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    no_data = "/proc/", "/sys/", "/dev/", "/etc/", *libraries

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and _collecting.get() and not isinstance(args[0], int):
            path, is_read = os.fsdecode(args[0]), args[2] & os.O_ACCMODE == os.O_RDONLY
            is_code = path.endswith((".py", ".pyc"))
            if is_read and not (is_code or path.startswith(no_data)):
                note_read(path)

    sys.addaudithook(hear)
