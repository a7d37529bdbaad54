"""The hashes of users' files, kept in the cache so that each file is read once."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.fingerprint import digest, hash_file
from fairseq_ext.cache.folder import CacheError
from fairseq_ext.cache.sharing import CacheMode, cache_mode, current_mode
from fairseq_ext.core.watch import note_read

# The coarsest file systems count time in steps of two seconds.
_SETTLED_NANOSECONDS = 2 * 10**9


class _Content(NamedTuple):
    """The parts of a file's status that change when the file is written or replaced."""

    inode: int
    size: int
    modified_ns: int


def _content_of(status: os.stat_result) -> _Content:
    return _Content(status.st_ino, status.st_size, status.st_mtime_ns)


def remembered(key: str, compute: Callable[[], str]) -> str:
    """Return a short text that is slow to compute, computing it once for ``key``."""

    def build(folder: Path) -> None:
        (folder / "digest").write_text(compute())

    # Other entries' keys are made of these texts, so they are built in every mode.
    mode = current_mode.get()
    try:
        with cache_mode(CacheMode.WAIT if mode == CacheMode.LOOK else mode):
            entry = cached_entry("digests", key, build)
            return (entry / "digest").read_text()
    except CacheError:  # A read-only cache may still hold all the large entries.
        return compute()


def file_digest(path: Path) -> str:
    """Return a key for a file's bytes. It is hashed again only if its status changes.

    A file that has only just changed is always hashed: a further write might not move
    its change time.
    """
    found = _file_digest(path)
    note_read(path, found)
    return found


def _file_digest(path: Path) -> str:
    status = os.stat(path)
    if time.time_ns() - status.st_ctime_ns < _SETTLED_NANOSECONDS:
        return hash_file(path)
    # No program can set the change time back. The device is left out, because each
    # machine has its own number for a shared one.
    key = digest(str(path), [*_content_of(status), status.st_ctime_ns])
    return remembered(key, lambda: hash_file(path))


def unchanged_check(file: Path) -> Callable[[], None]:
    """Return a function that raises if the file has changed since this call.

    Without it, a file's new content could be stored under the key of its old one.
    """
    before = _content_of(os.stat(file))

    def check() -> None:
        if _content_of(os.stat(file)) != before:
            raise ValueError(
                f"{file} changed while it was being read. Run again once it is complete"
            )

    return check
