"""Cache entries made from users' files: checked when opened, rebuilt if damaged."""

from __future__ import annotations

import contextlib
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from fairseq_ext.core.cache import built_once, cache_folder
from fairseq_ext.readers.fingerprint import digest, file_digest, file_state

_CHECKSUM = "checksum"
_PAGE_BYTES = 1 << 16
_CHECKED_PAGES = 256

Build = Callable[[Path], object]


def cached_entry(kind: str, key: str | None, build: Build) -> Path:
    """Return a folder that ``build`` has filled, now or in an earlier run.

    With no key, ``build`` runs every time and the entry is named after what it
    wrote, so that runs with the same result leave one entry between them.
    """
    if key is None:
        with _scratch(kind) as scratch:
            build(scratch)
            files = sorted(scratch.iterdir())
            return cached_entry(
                kind,
                digest([(file.name, file_digest(file)) for file in files]),
                lambda folder: [shutil.copy(file, folder) for file in files],
            )

    def build_and_sign(folder: Path) -> None:
        _remove_leftovers(folder.parent)
        build(folder)
        (folder / _CHECKSUM).write_bytes(_checksum(folder))

    entry = built_once(kind, key, build_and_sign)
    if _is_intact(entry):
        return entry
    with FileLock(entry.with_suffix(".lock")):
        # Another process may have rebuilt it while this one waited.
        if not _is_intact(entry):
            shutil.rmtree(entry, ignore_errors=True)
    return built_once(kind, key, build_and_sign)


def unchanged_check(files: Sequence[Path]) -> Callable[[], None]:
    """Return a function that raises if any of the files has changed since now.

    Otherwise one content could be stored under the key of another.
    """
    states = [file_state(file)[:4] for file in files]

    def check() -> None:
        for file, state in zip(files, states, strict=True):
            if file_state(file)[:4] != state:
                raise ValueError(
                    f"{file} changed while it was being read. Run again once it is "
                    "complete"
                )

    return check


@contextlib.contextmanager
def _scratch(kind: str) -> Iterator[Path]:
    folder = cache_folder(kind) / f"{uuid.uuid4().hex}.partial"
    _remove_leftovers(folder.parent)
    try:
        with FileLock(folder.with_suffix(".lock")):
            folder.mkdir()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        folder.with_suffix(".lock").unlink(missing_ok=True)


def _remove_leftovers(folder: Path) -> None:
    """Remove what killed builds left: a live one holds its lock."""
    for partial in folder.glob("*.partial"):
        lock = FileLock(partial.with_suffix(".lock"), timeout=0)
        with contextlib.suppress(OSError), lock:
            shutil.rmtree(partial, ignore_errors=True)


def _is_intact(entry: Path) -> bool:
    try:
        return (entry / _CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    """Cover all of each file up to 16 MiB, and that much of a larger one."""
    value = 0
    for path in sorted(folder.iterdir()):
        if path.name in (_CHECKSUM, "manifest.json"):
            continue
        size = path.stat().st_size
        with open(path, "rb") as file:
            for start in range(0, size, max(_PAGE_BYTES, size // _CHECKED_PAGES)):
                file.seek(start)
                value = zlib.crc32(file.read(_PAGE_BYTES), value)
    return b"%08x" % value
