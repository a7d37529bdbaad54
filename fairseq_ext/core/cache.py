"""The folder of derived files, and how an entry gets there."""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

CACHE_VERSION = 1
_MANIFEST = "manifest.json"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_folder(kind: str) -> Path:
    """Return the folder for one kind of entry, creating it if need be."""
    root = os.environ.get("FAIRSEQ_EXT_CACHE") or (
        Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fairseq-ext"
    )
    folder = Path(root).expanduser().absolute() / f"v{CACHE_VERSION}" / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from error
    return folder


def built_once(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the entry ``key``, calling ``build(folder)`` if it is not there whole.

    One process builds while the others wait. An entry gets its name only after its
    files are on disk, so a kill or a full disk leaves nothing that passes for one.
    """
    entry = cache_folder(kind) / key
    if _is_whole(entry):
        return entry
    partial = entry.with_name(f"{key}.partial")
    lock = FileLock(entry.with_name(f"{key}.lock"))
    try:
        lock.acquire()
    except OSError as error:
        raise _unwritable(entry.parent, error) from error
    try:
        if not _is_whole(entry):
            for leftover in (partial, entry):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir()
            build(partial)
            _seal(partial)
            partial.rename(entry)
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise _unwritable(entry.parent, error) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
    return entry


def _seal(folder: Path) -> None:
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    (folder / _MANIFEST).write_text(json.dumps(sizes))
    for file in folder.iterdir():
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / _MANIFEST).read_text())
        return all((entry / name).stat().st_size == n for name, n in sizes.items())
    except (OSError, ValueError):
        return False


def _unwritable(folder: Path, error: OSError) -> OSError:
    return OSError(
        error.errno,
        f"cannot write to the cache in {folder} ({error.strerror}). Make room "
        "there, or set FAIRSEQ_EXT_CACHE to a folder that you can write to",
    )
