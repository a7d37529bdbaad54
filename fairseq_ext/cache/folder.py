"""The cache's folder: where it is, its permissions, its locks and its errors."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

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
    """Make a folder and its parents, group-writable if the folder above is."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    add_permissions(folder, shared_mode(folder.parent))


def shared_mode(folder: Path) -> int:
    """Return a folder's permissions if a group may write to it, else 0."""
    mode = folder.stat().st_mode
    # Anyone may write to a sticky folder such as /tmp, but not to each other's files.
    return stat.S_IMODE(mode) if mode & stat.S_IWGRP and not mode & stat.S_ISVTX else 0


def add_permissions(path: Path, mode: int) -> None:
    if mode:
        with contextlib.suppress(OSError):  # Not every file system has permissions.
            path.chmod(stat.S_IMODE(path.stat().st_mode) | mode)


@contextlib.contextmanager
def locked(entry: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an entry's lock.

    Raises:
        NotReadyError: Another process holds the lock, and ``wait`` is false.
    """
    mode = 0o644 | (shared_mode(entry.parent) & 0o666)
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
        fix = "If a group shares it, have its owner run `chmod -R g+rwX` on it"
    else:
        fix = "Try again when its file system is in order"
    return CacheError(
        error.errno,
        f"cannot {action} the cache in {folder} ({error.strerror}). {fix}, or set "
        "FAIRSEQ_EXT_CACHE to another folder",
    )
