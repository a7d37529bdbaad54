"""A list of clips: for each row, a stretch of an audio file."""

from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod

import numpy as np
from xxhash import xxh3_128_digest

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.formats.audio import AudioFile, Sound, name_of
from fairseq_ext.formats.origin import Origin
from fairseq_ext.formats.row_hashes import combined

#: Where each row's audio lies, in its file's own frames. ``stated`` is the length of
#: the whole file, as its header has it.
STRETCH = np.dtype([(name, "<i8") for name in ("rate", "stated", "start", "frames")])


class Clips(ABC):
    """Knows each clip's file and length, so that planning opens none.

    Args:
        origin: The table or manifest, and each row's line in it.
        folders: For each of its files, the folder that relative paths start from.
    """

    #: Rows whose audio is missing or damaged, which the user has asked to skip.
    bad_rows = np.empty(0, np.int64)

    def __init__(
        self, origin: Origin, folders: list[str], stretches: np.ndarray
    ) -> None:
        self.origin, self.folders = origin, folders
        self._stretches = StoredArray(stretches.view("<i8"))

    def __len__(self) -> int:
        return len(self.stretches)

    @property
    def stretches(self) -> np.ndarray:
        return self._stretches.array.view(STRETCH)

    @property
    @abstractmethod
    def content(self) -> str:
        """Changes whenever the rows do, but not when their folder is moved."""

    @abstractmethod
    def cells(self, rows: np.ndarray) -> list[AudioFile]:
        """Return the rows' files as the list writes them."""

    @abstractmethod
    def read(self, file: AudioFile, row: int) -> tuple[np.ndarray, int]:
        """Return a row's samples and their rate. Raise if they are not as listed."""

    def check_all(self) -> None:
        """Raise if any clip is unfit, where only a sample has been checked so far."""
        return

    def files(self, rows: np.ndarray) -> list[AudioFile]:
        numbers = np.cumsum(self.origin.counts).searchsorted(rows, "right").tolist()
        return [
            os.path.join(self.folders[number], cell) if isinstance(cell, str) else cell
            for number, cell in zip(numbers, self.cells(rows), strict=True)
        ]

    def sounds(self, rows: np.ndarray, rate: int) -> list[Sound]:
        pairs = zip(self.files(rows), rows.tolist(), strict=True)
        return [Sound.at_rate(*self.read(file, row), rate) for file, row in pairs]

    def described(self, rows: np.ndarray) -> list[str]:
        """Return each clip's file and, if it is part of that, its times in seconds."""
        texts = []
        for file, stretch in zip(self.files(rows), self.stretches[rows], strict=True):
            rate, stated, start, frames = stretch.tolist()
            times = f" {start / rate:.3f}-{(start + frames) / rate:.3f} s"
            texts.append(name_of(file) + times * (frames != stated))
        return texts

    def identities(self, rows: np.ndarray) -> np.ndarray:
        """Return hashes that are equal for the same stretch of the same file."""
        real = functools.cache(os.path.realpath)  # Following each file's link is slow.

        def resolved(path: str) -> str:
            folder, name = os.path.split(path)
            return os.path.join(real(folder), name)

        files = [resolved(f) if isinstance(f, str) else f for f in self.files(rows)]
        return self._with_stretches(hash_files(files), rows)

    def written_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Return hashes of the clips as they are listed, wherever their folder is."""
        return self._with_stretches(hash_files(self.cells(rows)), rows)

    def _with_stretches(self, hashes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        own = self.stretches[rows]
        starts, frames = (
            own[n].astype(np.uint64)[:, None] for n in ("start", "frames")
        )
        # A whole file is the same clip, however exactly its length has been listed.
        frames[own["frames"] == own["stated"]] = 0
        return combined([starts, frames, hashes])


def hash_files(files: list[AudioFile]) -> np.ndarray:
    """Hash each path, or each file's bytes, in the form of ``row_hashes``."""
    digests = b"".join(xxh3_128_digest(os.fsencode(file)) for file in files)
    return np.frombuffer(digests, "<u8").reshape(-1, 2)
