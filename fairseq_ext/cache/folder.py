"""The cache's folder: where it is, its locks and its errors."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fairseq_ext.cache.permissions import is_groups, set_permissions
from fairseq_ext.cache.sharing import NotReadyError

#: Raise this to have every entry built again, as after correcting a reader.
CACHE_VERSION = 2
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class CacheError(OSError):
    """The file system refused something in the cache."""


def cache_root() -> Path:
    root = os.environ.get("FAIRSEQ_EXT_CACHE") or (
        Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fairseq-ext"
    )
    return Path(root).expanduser().absolute() / f"v{CACHE_VERSION}"


def cache_folder(kind: str) -> Path:
    """Return the folder for one kind of entry, creating it if need be."""
    folder = cache_root() / kind
    with cache_errors("write to", folder):
        make_folder(folder)
    return folder


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, private unless the folder above is a group's."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)
    set_permissions(folder)


@contextlib.contextmanager
def locked(entry: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an entry's lock.

    Raises:
        NotReadyError: Another process holds the lock, and ``wait`` is false.
    """
    mode = 0o660 if is_groups(entry.parent) else 0o600
    # Without flock, filelock would use a marker file. A builder that is killed on
    # another host leaves its marker behind, and we would wait for ever.
    lock = FileLock(
        entry.with_suffix(".lock"),
        timeout=-1 if wait else 0,
        mode=mode,
        fallback_to_soft=False,
    )
    with cache_errors("lock", entry.parent):
        try:
            lock.acquire()
        except Timeout:
            raise NotReadyError(entry) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def cache_errors(action: str, folder: Path) -> Iterator[None]:
    """Turn an ``OSError`` into a ``CacheError`` that says how to fix it."""
    try:
        yield
    except OSError as error:
        raise cache_error(action, folder, error) from error


def cache_error(action: str, folder: Path, error: OSError) -> CacheError:
    if error.errno in NO_ROOM:
        fix = "Make room there"
    elif error.errno in _NO_LOCKS:
        fix = "Its file system has no working locks: mount it with flock"
    elif error.errno in (errno.EACCES, errno.EPERM):
        fix = (
            "If a group shares it, have its owner run `chgrp -R GROUP` and "
            "`chmod -R g+rwX` on it"
        )
    elif error.errno == errno.EROFS:
        fix = "Run `fairseq-ext prepare` where it can be written"
    else:
        fix = "Try again when its file system is in order"
    return CacheError(
        error.errno,
        f"cannot {action} the cache in {folder} ({error.strerror}). {fix}, or set "
        "FAIRSEQ_EXT_CACHE to another folder",
    )
