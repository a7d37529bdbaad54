"""Recordings of noise, decoded and resampled once into the cache."""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path

import numpy as np

from fairseq_ext.cache.entries import cached_entry, progress_bar
from fairseq_ext.cache.file_digests import file_digest
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import map_file
from fairseq_ext.core.parallel import ordered_map
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.audio import Sound, checked_header


class Noises:
    """Each recording is held as int16 at full scale, since its level does not count."""

    def __init__(self, files: list[Path], rate: int) -> None:
        self.files = files
        key = digest(list(map(file_digest, files)), rate)
        self._entry = cached_entry("noises", key, partial(_write, files, rate), files)

    def __len__(self) -> int:
        return len(self.files)

    def __getstate__(self) -> dict[str, object]:
        return {"files": self.files, "_entry": self._entry}

    @cached_property
    def _recordings(self) -> list[np.ndarray]:
        samples = map_file(self._entry / "samples").view("<i2")
        return np.split(samples, np.load(self._entry / "starts.npy")[1:-1])

    def stretch(self, number: int, place: float, length: int) -> np.ndarray:
        """Return new float32 samples, not all 0. ``place`` is from 0 to 1."""
        recording = self._recordings[number]
        spare = len(recording) - length
        start = int(place * (spare + 1 if spare >= 0 else len(recording)))
        found = _looped(recording, start, length)
        if not found.any():  # No gain would bring silence to the ratio.
            found = _looped(recording, int((recording != 0).argmax()), length)
        return found.astype(np.float32)


def _looped(recording: np.ndarray, start: int, length: int) -> np.ndarray:
    if start + length > len(recording):
        recording = np.tile(recording, -(-(start + length) // len(recording)))
    return recording[start : start + length]


def _write(files: list[Path], rate: int, folder: Path) -> None:
    decoded, sizes = ordered_map(partial(_decoded, rate), files, holds_gil=False), []
    with (
        open(folder / "samples", "wb") as output,
        progress_bar("reading noise", "", len(files), unit=" files") as bar,
    ):
        for samples in decoded:
            output.write(samples.data)
            sizes.append(len(samples))
            bar.update()
    np.save(folder / "starts.npy", offsets_of(sizes))


def _decoded(rate: int, file: Path) -> np.ndarray:
    checked_header(str(file))
    samples = Sound.read(str(file), rate).waveform()
    peak = np.abs(samples).max(initial=0)
    if not 0 < peak < np.inf:
        raise ValueError(f"{file} has no sound to use as noise. Remove it")
    return np.rint(samples * (np.iinfo(np.int16).max / peak)).astype("<i2")
