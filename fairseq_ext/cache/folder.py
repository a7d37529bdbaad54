"""The folder of derived files, and how an entry gets there."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fairseq_ext.cache.sharing import NotReadyError, Patience, patience, with_patience

CACHE_VERSION = 1
MANIFEST = "manifest.json"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_USE_NOTED_SECONDS = 3600
_BACKDATED_SECONDS = 2

Build = Callable[[Path], object]
Check = Callable[[Path], bool]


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
    with _explained("write to", folder):
        make_folder(folder)
    return folder


def make_folder(folder: Path) -> None:
    """Make a folder and its parents. Below a group's folder, they are the group's."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    _share(folder, _shared_mode(folder.parent))


def _shared_mode(folder: Path) -> int:
    """Return a folder's permissions if a group may write to it, else 0."""
    mode = folder.stat().st_mode
    # Anyone may write to a sticky folder such as /tmp, but not to each other's files.
    return stat.S_IMODE(mode) if mode & stat.S_IWGRP and not mode & stat.S_ISVTX else 0


def _share(path: Path, mode: int) -> None:
    if mode:
        with contextlib.suppress(OSError):  # Not every file system has permissions.
            path.chmod(stat.S_IMODE(path.stat().st_mode) | mode)


@contextlib.contextmanager
def locked(entry: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an entry's lock. Without ``wait``, a held one raises ``NotReadyError``."""
    mode = 0o644 | _shared_mode(entry.parent) & 0o666
    lock = FileLock(entry.with_suffix(".lock"), timeout=-1 if wait else 0, mode=mode)
    with _explained("lock", entry.parent):
        try:
            lock.acquire()
        except Timeout:
            raise NotReadyError(entry) from None
        except NotImplementedError as error:
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS)) from error
    try:
        yield
    finally:
        lock.release()


def find_entry(kind: str, key: str, check: Check | None = None) -> Path | None:
    """Return an entry if it is there whole and passes ``check``, and note its use.

    An error of the file system is raised, for it says nothing about the entry.
    """
    entry = cache_root() / kind / key
    with _explained("read", entry):
        try:
            if not _is_whole(entry) or (check and not check(entry)):
                return None
            used = entry.stat().st_mtime
        except (FileNotFoundError, NotADirectoryError):
            return None
    if time.time() - used > _USE_NOTED_SECONDS:
        with contextlib.suppress(OSError):  # A cache may be read-only.
            os.utime(entry)
    return entry


def built_once(kind: str, key: str, build: Build, check: Check | None = None) -> Path:
    """Return the entry ``key``, calling ``build(folder)`` if it is not there whole.

    One process builds while the others wait. An entry gets its name only after its
    files are on disk, so a kill or a full disk leaves nothing that passes for one.
    """
    if found := find_entry(kind, key, check):
        return found
    if patience.get() == Patience.LOOK:
        raise NotReadyError(key)
    entry = cache_folder(kind) / key
    partial = entry.with_suffix(".partial")
    with locked(entry, wait=patience.get() == Patience.WAIT):
        if find_entry(kind, key, check):
            return entry
        try:
            with _explained("write to", entry.parent):
                for leftover in filter(Path.exists, (partial, entry)):
                    shutil.rmtree(leftover)
                make_folder(partial)
            with with_patience(Patience.WAIT):
                build(partial)
            _seal(partial)
            partial.rename(entry)
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise _refusal("write to", entry.parent, error) from error
            raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return entry


def _seal(folder: Path) -> None:
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    (folder / MANIFEST).write_text(json.dumps(sizes))
    earlier = (folder / MANIFEST).stat().st_mtime - _BACKDATED_SECONDS
    readers = _shared_mode(folder) & 0o444
    for file in folder.iterdir():
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())
        _share(file, readers)
        if file.name != MANIFEST:
            with contextlib.suppress(OSError):  # It only saves time: see is_untouched.
                os.utime(file, (earlier, earlier))


def is_untouched(entry: Path) -> bool:
    """Say whether no file of an entry has been written to since it was sealed."""
    times = {file.name: file.stat().st_mtime_ns for file in os.scandir(entry)}
    sealed = times.pop(MANIFEST, 0)
    return all(written < sealed for written in times.values())


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / MANIFEST).read_bytes())
    except ValueError:
        return False
    return all(os.stat(f"{entry}/{name}").st_size == n for name, n in sizes.items())


@contextlib.contextmanager
def _explained(action: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _refusal(action, folder, error) from error


def _refusal(action: str, folder: Path, error: OSError) -> CacheError:
    if error.errno in _NO_ROOM:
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
