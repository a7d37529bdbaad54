"""The clips of a table: a column of files, and perhaps columns of times."""

from __future__ import annotations

import os
import unicodedata
from functools import partial
from pathlib import Path

import numpy as np

from fairseq_ext.cache.fingerprint import digest, hash_array
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.errors import printable
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.audio import AudioFile, name_of, read_stretch
from fairseq_ext.formats.clips import STRETCH, Clips
from fairseq_ext.formats.headers import Headers, read_headers
from fairseq_ext.formats.tables.table import Table, check_bad_rows

AUDIO, START, END, DURATION = "audio", "start", "end", "duration"
TIMES = START, END, DURATION
#: Stands in for a time that a row does not give.
NO_TIME = -1e18
#: Times are often rounded, so a stretch may seem to pass its recording's end by this.
_ROUNDING_SECONDS = 0.01


class TableClips(Clips):
    """Checks every clip. ``table`` has the field ``audio``, and any of ``TIMES``.

    Args:
        folder: Where relative paths start. By default, each file's own folder.
        bad_rows: ``"error"`` or ``"skip"``; None where a recipe cannot choose.
    """

    def __init__(self, table: Table, folder: Path | None, bad_rows: str | None) -> None:
        self._table, self.origin = table, table.origin
        self.folders = [str(folder or Path(file).parent) for file in self.origin.files]
        parts = shared_map(self._headers, range(len(self.folders)))
        rates, stated, frames, faults = zip(*parts, strict=True)
        headers = Headers(
            np.concatenate(rates),
            np.concatenate(stated),
            np.concatenate(frames),
            next(filter(None, faults), None),
        )
        stretches, unfit = _stretches(headers, self._times())
        self.bad_rows = np.flatnonzero(np.any(list(unfit.values()), axis=0))
        if len(self.bad_rows):
            self._report(headers, unfit, bad_rows)
        stretches[self.bad_rows] = 1, 0, 0, 0
        super().__init__(self.origin, self.folders, stretches)

    def _headers(self, number: int) -> Headers:
        first, size = offsets_of(self.origin.counts)[number], self.origin.counts[number]
        key = digest(self._table.entries[number], self.folders[number])
        listing = Path(self.origin.files[number])
        return read_headers(listing, key, size, partial(self._files_from, first))

    def _files_from(self, first: int, rows: np.ndarray) -> list[AudioFile]:
        return self.files(first + rows)

    def _times(self) -> dict[str, np.ndarray]:
        columns = self._table.columns
        return {name: columns[name].to_numpy() for name in TIMES if name in columns}

    def _report(
        self, headers: Headers, unfit: dict[str, np.ndarray], bad_rows: str | None
    ) -> None:
        row = int(self.bad_rows[0])
        [file] = self.files(self.bad_rows[:1])
        times = ", ".join(
            f"{name} {column[row]:g}"
            for name, column in self._times().items()
            if column[row] != NO_TIME
        )
        problem = next(text for text, marks in unfit.items() if marks[row]).format(
            unreadable=headers.first_fault,
            file=name_of(file),
            stretch=f"its stretch ({times})",
            seconds=headers.frames[row] / max(headers.rates[row], 1),
        )
        if bad_rows and isinstance(file, str) and not os.path.exists(file):
            problem += f" ({_why_missing(file)})"
        fault = printable(f"{self.origin(row)}: {problem}")
        if bad_rows != "skip":
            skipping = " or, to drop and count them, give `bad_rows: skip`"
            raise ValueError(
                f"{fault}. {len(self.bad_rows):,} of {len(self._table):,} clips are "
                f"bad. Mend them{skipping if bad_rows else ''}"
            )
        dropped = self._table.dropped
        rows = len(self._table) + sum(dropped.values())
        check_bad_rows(len(self.bad_rows) + dropped["bad_rows"], rows, fault)

    @property
    def content(self) -> str:
        return digest(self._table.key, hash_array(self._stretches.array))

    def cells(self, rows: np.ndarray) -> list[AudioFile]:
        return list(map(_file_in, self._table.take(rows).field(AUDIO).to_pylist()))

    def read(self, file: AudioFile, row: int) -> tuple[np.ndarray, int]:
        rate, stated, start, frames = self.stretches[row].tolist()
        samples, header = read_stretch(file, start, frames)
        if (header.rate, header.stated, len(samples)) != (rate, stated, frames):
            raise ValueError(
                f"{name_of(file)} is damaged, or has changed since its length was "
                "read. Restore it; or, to have all clips checked again, `touch` the "
                "table"
            )
        return samples, rate


def _why_missing(file: str) -> str:
    for form in ("NFC", "NFD"):  # macOS takes these for one name, and Linux for two.
        if os.path.exists(unicodedata.normalize(form, file)):
            return (
                f"its name looks the same on disk, but is in Unicode's form {form} "
                f"there. Normalise the table's paths to {form}"
            )
    return "paths are relative to `audio_dir`, or else to the table"


def _file_in(cell: object) -> AudioFile:
    if isinstance(cell, dict):  # Hugging Face's type Audio has one of these, or both.
        cell = cell.get("bytes") or cell.get("path") or b""
    return cell if isinstance(cell, bytes) else str(cell).strip().replace("\\", "/")


def _stretches(
    headers: Headers, times: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the rows' stretches, and marks for each way in which a row can be bad."""
    rates, whole = headers.rates, headers.frames
    absent = np.full(len(rates), NO_TIME)
    start, end, duration = (times.get(name, absent) for name in TIMES)
    has_start, has_end, has_duration = (t != NO_TIME for t in (start, end, duration))
    first = np.rint(np.where(has_start, start, 0) * rates)
    last = np.select(
        [has_end, has_duration],
        [np.rint(end * rates), first + np.rint(duration * rates)],
        whole,
    )
    is_open = has_start & ~(has_end | has_duration) & (len(times) > 1)
    unfit = {
        "{unreadable}": rates == 0,
        "{file} is empty": whole == 0,
        # NeMo leaves out a start of 0, but then gives a duration.
        "{stretch} lacks a start or an end": is_open | (has_end & ~has_start),
        "{stretch} passes the end of {file}, which lasts {seconds:g} s. Times are in "
        "seconds": (first >= whole) | (last > whole + _ROUNDING_SECONDS * rates),
        "{stretch} is empty, or begins before 0": (first < 0) | (last <= first),
    }
    stretches = np.empty(len(rates), STRETCH)
    stretches["rate"], stretches["stated"] = rates, headers.stated
    stretches["start"] = first.clip(0, whole)
    stretches["frames"] = last.clip(0, whole) - stretches["start"]
    return stretches, unfit
