"""The headers of a list's audio files, read once on several threads and cached."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fairseq_ext.cache.entries import cached_entry, progress_bar
from fairseq_ext.cache.file_digests import remembered
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import map_file
from fairseq_ext.core.lengths import blocks, evenly
from fairseq_ext.core.parallel import ordered_map
from fairseq_ext.formats.audio import AudioFile, Header, checked_header, path_on_disk

#: From some rows of a list to their files.
FilesOf = Callable[[np.ndarray], list[AudioFile]]

_ROWS_AT_ONCE = 256
#: A later start looks at the size and date of so many files, and of their folders.
_WATCHED_ROWS = 256
_REMEMBERED_PATHS = 1 << 16
#: The header of a file that cannot be read.
_UNREADABLE = Header(0, 0, 0)


class Headers(NamedTuple):
    """The fields of ``Header`` for each row. An unreadable file has the rate 0."""

    rates: np.ndarray
    stated: np.ndarray
    frames: np.ndarray
    #: Why the first unreadable file could not be read.
    first_fault: str | None


def read_headers(listing: Path, key: str, size: int, files_of: FilesOf) -> Headers:
    """Return the headers of the ``size`` rows of a table or a manifest.

    They are read again if a file has changed. Asking for every file's date would delay
    each start, so that is done only if there is a sign of a change.

    Args:
        key: Changes whenever ``files_of`` would give other files.
    """

    def every_path() -> Iterator[str]:
        for rows in blocks(0, size, _ROWS_AT_ONCE):
            yield from _paths(files_of(rows))

    def build(folder: Path) -> None:
        _write_headers(folder, listing, size, files_of)

    def cached(watched: list[str]) -> Headers:
        signs = digest("clips", key, _dates(watched))
        dates = remembered(signs, lambda: _dates(every_path()))
        entry = cached_entry("clips", digest(key, dates), build, [listing])
        rates, stated, frames = map_file(entry / "headers").view("<i8").reshape(-1, 3).T
        fault = json.loads((entry / "fault.json").read_text())
        return Headers(rates, stated, frames, fault)

    sample = _paths(files_of(evenly(size, _WATCHED_ROWS)))
    watched = [str(listing), *sample, *dict.fromkeys(map(os.path.dirname, sample))]
    headers = cached(watched)
    bad_rows = np.flatnonzero(headers.frames == 0)
    # A file that was bad may have been mended in its place.
    return cached(watched + _paths(files_of(bad_rows))) if len(bad_rows) else headers


def _paths(files: list[AudioFile]) -> list[str]:
    return list(dict.fromkeys(path_on_disk(f) for f in files if isinstance(f, str)))


def _dates(paths: Iterable[str]) -> str:
    """Return a hash of the files' sizes and times of change. None is opened."""
    state = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
            state.update(f"{status.st_size} {status.st_mtime_ns},".encode())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            state.update(b",")
    return state.hexdigest()


def _header_or_fault(file: AudioFile) -> tuple[Header, str | None]:
    try:
        return checked_header(file), None
    except (FileNotFoundError, ValueError) as error:
        return _UNREADABLE, str(error)


def _write_headers(folder: Path, listing: Path, size: int, files_of: FilesOf) -> None:
    @lru_cache(_REMEMBERED_PATHS)  # A recording may have many stretches.
    def at_path(path: str) -> tuple[Header, str | None]:
        return _header_or_fault(path)

    def header_of(file: AudioFile) -> tuple[Header, str | None]:
        return at_path(file) if isinstance(file, str) else _header_or_fault(file)

    def read(rows: np.ndarray) -> list[tuple[Header, str | None]]:
        return list(map(header_of, files_of(rows)))

    first_fault = None
    parts = ordered_map(read, blocks(0, size, _ROWS_AT_ONCE), holds_gil=False)
    with (
        open(folder / "headers", "wb") as output,
        progress_bar("checking the clips of", listing, size, unit=" clips") as bar,
    ):
        for part in parts:
            headers, faults = zip(*part, strict=True)
            output.write(np.array(headers, "<i8").data)
            first_fault = first_fault or next(filter(None, faults), None)
            bar.update(len(part))
    (folder / "fault.json").write_text(json.dumps(first_fault))
