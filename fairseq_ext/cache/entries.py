"""Cache entries made from users' files: checked when opened, rebuilt if damaged."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from fairseq_ext.cache.fingerprint import digest, file_state, hash_file
from fairseq_ext.cache.folder import (
    MANIFEST,
    Build,
    built_once,
    cache_folder,
    find_entry,
    is_untouched,
    locked,
    make_folder,
)
from fairseq_ext.cache.sharing import NotReadyError, Patience, patience
from fairseq_ext.core.files import PathLike

_CHECKSUM = "checksum"
_SOURCES = "sources.json"
_PAGE_BYTES = 1 << 16
_CHECKED_PAGES = 256


def cached_entry(
    kind: str, key: str | None, build: Build, sources: Sequence[PathLike]
) -> Path:
    """Return a folder that ``build`` has filled from ``sources``, now or earlier.

    With no key, ``build`` runs every time and the entry is named after what it
    wrote, so that runs with the same result leave one entry between them.
    """
    if key is None:
        if patience.get() == Patience.LOOK:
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

    def build_and_sign(folder: Path) -> None:
        _sweep_once(folder.parent)
        build(folder)
        (folder / _SOURCES).write_text(json.dumps([str(file) for file in sources]))
        (folder / _CHECKSUM).write_bytes(_checksum(folder))

    return built_once(kind, key, build_and_sign, _is_intact)


def existing_entry(kind: str, key: str) -> Path | None:
    return find_entry(kind, key, _is_intact)


def sources_of(entry: Path) -> list[str]:
    """Return the files that an entry was made from, if it says."""
    try:
        return list(json.loads((entry / _SOURCES).read_bytes()))
    except (FileNotFoundError, ValueError):
        return []


def unchanged_check(file: Path) -> Callable[[], None]:
    """Return a function that raises if the file has changed since now.

    Otherwise one content could be stored under the key of another.
    """
    state = file_state(file)[:4]

    def check() -> None:
        if file_state(file)[:4] != state:
            raise ValueError(
                f"{file} changed while it was being read. Run again once it is complete"
            )

    return check


def progress_bar(work: str, file: PathLike, size: int) -> tqdm:
    """Return a bar over ``size`` bytes, which shows only if the work takes a while."""
    # A job's log keeps every update, where a terminal shows only the last.
    pause = 0.5 if sys.stderr.isatty() else 30
    return tqdm(
        desc=f"{work} {ascii(Path(file).name)[1:-1]}".strip(),
        total=size,
        unit="B",
        unit_scale=True,
        delay=pause,
        mininterval=pause,
        maxinterval=2 * pause,
    )


@contextlib.contextmanager
def scratch_folder(kind: str) -> Iterator[Path]:
    """Lend a folder in the cache, which a later build removes if this one is killed."""
    folder = cache_folder(kind) / f"{uuid.uuid4().hex}.partial"
    remove_leftovers(folder.parent)
    try:
        with locked(folder):
            make_folder(folder)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        folder.with_suffix(".lock").unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Remove what killed builds left: a live one holds its lock."""
    for name in os.listdir(folder):
        if name.endswith(".partial"):
            lock = locked(folder / name, wait=False)
            with contextlib.suppress(OSError, NotReadyError), lock:
                shutil.rmtree(folder / name, ignore_errors=True)


# A sweep lists the folder, so one for each file of a corpus would take quadratic time.
_sweep_once = functools.cache(remove_leftovers)


def _is_intact(entry: Path) -> bool:
    return is_untouched(entry) or (entry / _CHECKSUM).read_bytes() == _checksum(entry)


def _checksum(folder: Path) -> bytes:
    """Cover all of each file up to 16 MiB, and that much of a larger one."""
    value = 0
    for path in sorted(folder.iterdir()):
        if path.name in (_CHECKSUM, MANIFEST):
            continue
        size = path.stat().st_size
        with open(path, "rb") as file:
            for start in range(0, size, max(_PAGE_BYTES, size // _CHECKED_PAGES)):
                file.seek(start)
                value = zlib.crc32(file.read(_PAGE_BYTES), value)
    return b"%08x" % value
