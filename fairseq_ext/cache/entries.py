"""The one way into the cache: an entry is checked when opened, and built if need be.

An entry is a folder ``KIND/KEY``. One process builds it while the others wait. It gets
its name only after its files are on disk, so a kill or a full disk leaves no entry.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from fairseq_ext.cache.fingerprint import digest, hash_file
from fairseq_ext.cache.folder import (
    NO_ROOM,
    cache_error,
    cache_errors,
    cache_folder,
    cache_root,
    locked,
    make_folder,
)
from fairseq_ext.cache.integrity import holds_bytes, is_intact, seal
from fairseq_ext.cache.sharing import (
    CacheMode,
    NotReadyError,
    cache_mode,
    current_mode,
)
from fairseq_ext.cache.unfinished import discard, partial_folder, remove_leftovers
from fairseq_ext.core.files import PathLike

_SOURCES = "sources.json"
# An entry's time of last use, which `fairseq-ext cache` shows, is kept to the hour.
_LAST_USE_SECONDS = 3600

Build = Callable[[Path], object]
Check = Callable[[Path], bool]


def cached_entry(
    kind: str,
    key: str | None,
    build: Build,
    sources: Sequence[PathLike] = (),
    *,
    accept: Check | None = None,
) -> Path:
    """Return an entry's folder, calling ``build(folder)`` if it is missing or damaged.

    Args:
        key: With None, ``build`` runs every time and the entry is named after the
            files that it wrote, so that runs with the same result share one entry.
        sources: The user's files that it is made from, for ``fairseq-ext cache``.
        accept: Says whether an intact entry may be used. If not, it is built again.
    """
    if key is None:
        return _entry_by_content(kind, build, sources)
    find = functools.partial(_existing_entry, kind, key, accept)
    if found := find():
        return found
    if current_mode.get() == CacheMode.LOOK:
        raise NotReadyError(key)
    entry = cache_folder(kind) / key
    # Before taking the lock, which would make this entry's own remains look alive.
    with cache_errors("read", entry.parent):
        _remove_leftovers_once(entry.parent)
    with locked(entry, wait=current_mode.get() == CacheMode.WAIT):
        if not find():  # Another process may have built it while we waited.
            _build(entry, build, sources, find)
    return entry


def entry_holding(kind: str, key: str, files: Mapping[str, bytes | memoryview]) -> Path:
    """Return an entry with these files. An existing one is compared byte for byte."""

    def build(folder: Path) -> None:
        for name, content in files.items():
            (folder / name).write_bytes(content)

    def is_equal(entry: Path) -> bool:
        return all(holds_bytes(entry / name, data) for name, data in files.items())

    return cached_entry(kind, key, build, accept=is_equal)


def _existing_entry(kind: str, key: str, accept: Check | None = None) -> Path | None:
    """Return the entry that :func:`cached_entry` would find, and never build one.

    An error of the file system is raised, since it does not show the entry damaged.
    """
    entry = cache_root() / kind / key
    with cache_errors("read", entry):
        try:
            if not is_intact(entry) or (accept and not accept(entry)):
                return None
            last_use = entry.stat().st_mtime
        except (FileNotFoundError, NotADirectoryError):
            return None
    if time.time() - last_use > _LAST_USE_SECONDS:
        with contextlib.suppress(OSError):  # A cache may be read-only.
            os.utime(entry)
    return entry


def _build(
    entry: Path,
    build: Build,
    sources: Sequence[PathLike],
    find: Callable[[], Path | None],
) -> None:
    partial = partial_folder(entry)
    try:
        with cache_errors("write to", entry.parent):
            make_folder(partial)
        with cache_mode(CacheMode.WAIT):
            build(partial)
        if sources:
            (partial / _SOURCES).write_text(json.dumps(list(map(str, sources))))
        seal(partial)
        # Where locks are local to each machine, another may have built it meanwhile.
        while not _published(partial, entry) and not find():
            with cache_errors("write to", entry.parent):
                discard(entry)  # It is damaged.
    except OSError as error:
        if error.errno in NO_ROOM:
            raise cache_error("write to", entry.parent, error) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _published(partial: Path, entry: Path) -> bool:
    """Give a finished folder the entry's name, unless that is taken."""
    try:
        partial.rename(entry)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _entry_by_content(kind: str, build: Build, sources: Sequence[PathLike]) -> Path:
    if current_mode.get() == CacheMode.LOOK:
        raise NotReadyError(kind)
    with scratch_folder(kind) as scratch:
        build(scratch)
        files = sorted(scratch.iterdir())
        return cached_entry(
            kind,
            digest([(file.name, hash_file(file)) for file in files]),
            lambda folder: [shutil.copy(file, folder) for file in files],
            sources,
        )


def sources_of(entry: Path) -> list[str]:
    """Return the files that an entry was made from, if it has a record of them."""
    try:
        return list(json.loads((entry / _SOURCES).read_bytes()))
    except (FileNotFoundError, ValueError):
        return []


def progress_pause() -> float:
    """Return the seconds between two updates of a progress bar."""
    # A job's log keeps every update, where a terminal shows only the last.
    return 0.5 if sys.stderr.isatty() else 30


def progress_bar(work: str, file: PathLike, size: int, unit: str = "B") -> tqdm:
    """Return a bar over ``size`` units, which shows only if the work takes a while."""
    pause = progress_pause()
    return tqdm(
        desc=f"{work} {ascii(Path(file).name)[1:-1]}".strip(),
        total=size,
        unit=unit,
        unit_scale=True,
        delay=pause,
        mininterval=pause,
        maxinterval=2 * pause,
    )


@contextlib.contextmanager
def scratch_folder(kind: str) -> Iterator[Path]:
    """Yield a temporary folder in the cache. After a kill, a later build removes it."""
    entry = cache_folder(kind) / uuid.uuid4().hex
    folder = partial_folder(entry)
    remove_leftovers(entry.parent)
    try:
        with locked(entry):
            make_folder(folder)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        entry.with_suffix(".lock").unlink(missing_ok=True)


# Listing the folder again for each file of a corpus would take quadratic time.
_remove_leftovers_once = functools.cache(remove_leftovers)
