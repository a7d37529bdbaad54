"""``fairseq-ext cache``: list the cache, or remove what has long been unused."""

from __future__ import annotations

import argparse
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from fairseq_ext.cache.entries import sources_of
from fairseq_ext.cache.folder import CACHE_VERSION, cache_root, locked
from fairseq_ext.cache.sharing import NotReadyError
from fairseq_ext.cache.unfinished import discard, remove_leftovers
from fairseq_ext.core.errors import printable
from fairseq_ext.core.plain_text import aligned

_DAY = 86_400
# Every file has an entry of this kind, of a few bytes, so they share one line.
_DIGESTS = "digests"


class _Entry(NamedTuple):
    folder: Path
    size: int
    used: float


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext cache",
        description="List the entries of the cache, with their sources and sizes.",
    )
    parser.add_argument(
        "--prune",
        type=float,
        metavar="DAYS",
        help="remove the entries that no run has opened for so long; 0 removes all",
    )
    return parser


def _kinds() -> list[Path]:
    """Return the folder of each kind of entry, also in earlier versions' caches."""
    roots = [cache_root().with_name(f"v{n}") for n in range(1, CACHE_VERSION + 1)]
    return sorted(kind for root in roots for kind in root.glob("*") if kind.is_dir())


def _entries() -> Iterator[_Entry]:
    for folder in (f for kind in _kinds() for f in kind.iterdir() if not f.suffix):
        # Another process may remove the entry meanwhile.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            size = sum(file.stat().st_size for file in os.scandir(folder))
            yield _Entry(folder, size, folder.stat().st_mtime)


def _size(entries: list[_Entry]) -> str:
    return str(tqdm.format_sizeof(sum(entry.size for entry in entries), "B"))


def _summary(entries: list[_Entry]) -> str:
    return (
        f"{len(entries):,} entr{'y' if len(entries) == 1 else 'ies'}, {_size(entries)}"
    )


def _list() -> None:
    entries = sorted(_entries(), key=lambda entry: -entry.size)
    rows = [["kind", "size", "last used", "made from"]]
    for entry in entries:
        if (kind := entry.folder.parent.name) != _DIGESTS:
            first, *others = sources_of(entry.folder) or ["-"]
            day = time.strftime("%Y-%m-%d", time.localtime(entry.used))
            more = f" and {len(others):,} more" if others else ""
            old = "" if entry.folder.is_relative_to(cache_root()) else " (old)"
            rows.append([kind + old, _size([entry]), day, first + more])
    if digests := [entry for entry in entries if entry.folder.parent.name == _DIGESTS]:
        rows.append(
            [_DIGESTS, _size(digests), "-", f"{len(digests):,} files and columns"]
        )
    if entries:
        print(aligned(rows, left=(0, 2, 3)))
    print(f"{_summary(entries)} in {printable(str(cache_root().parent))}")


def _prune(days: float) -> None:
    removed, oldest = [], time.time() - days * _DAY
    for entry in _entries():
        if entry.used <= oldest:
            with contextlib.suppress(NotReadyError), locked(entry.folder, wait=False):
                discard(entry.folder)
                removed.append(entry)
    for kind in _kinds():
        remove_leftovers(kind, days * _DAY)
    print(f"removed {_summary(removed)}; {_summary(list(_entries()))} left")


def main(argv: list[str]) -> int:
    parser = _parser()
    days = parser.parse_args(argv).prune
    if days is None:
        _list()
    elif days >= 0:
        _prune(days)
    else:
        parser.error("--prune takes a number of days, 0 or more")
    return 0
