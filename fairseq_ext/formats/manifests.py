"""wav2vec's manifests: a folder, then each clip's file and number of samples."""

from __future__ import annotations

import hashlib
import os
import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.fingerprint import digest, hash_array
from fairseq_ext.core.errors import errors_from, printable_errors
from fairseq_ext.core.lengths import evenly
from fairseq_ext.formats.audio import AudioFile, checked_header, name_of, read_stretch
from fairseq_ext.formats.clips import STRETCH, Clips
from fairseq_ext.formats.headers import read_headers
from fairseq_ext.formats.origin import Origin
from fairseq_ext.formats.texts import FileText

# A file name may not hold a tab, so `a.wav <tab> 16,000` is refused, and not read
# as 0 samples. A table library may add quotes, or write 16000.0.
_CLIP = r'^"?(?P<name>[^\t]*[^\t ,;"])[\t ,;"]+(?P<samples>\d{1,18})(?:\.0)?"?$'
#: So many clips are opened at the start, as all of a large corpus would delay it.
CHECKED_CLIPS = 32
#: Programs disagree on the length of a compressed file.
LENGTH_TOLERANCE = 0.05


class Manifest(NamedTuple):
    path: Path
    #: The folder that relative names start from.
    root: str
    names: pa.Array
    #: The number of samples in each clip, at its own rate.
    sizes: np.ndarray
    lines: np.ndarray


@printable_errors()
def read_manifest(path: Path) -> Manifest:
    """Check a manifest. Blank lines, a byte-order mark and any separator are fine."""
    if not path.is_file():
        present = sorted(other.name for other in path.parent.glob("*.tsv"))
        raise FileNotFoundError(
            f"{path} does not exist; the folder has "
            f"{', '.join(present[:12]) or 'no .tsv file'}"
        )
    root, start = None, 0
    names, sizes, numbers = [], [], []
    for block in FileText(path).blocks():
        lines = pc.utf8_trim(block, " \t\r")
        filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
        if len(filled) and root is None:
            first = lines[filled[0]].as_py()
            if start + filled[0] > 0 and _is_clip(first):
                root = ""  # The folder's line is empty: the clips have whole paths.
            else:
                root, filled = _root(path, first), filled[1:]
        clips = pc.extract_regex(lines.take(filled), _CLIP)
        if clips.null_count:
            at = filled[pc.index(clips.is_null(), True).as_py()]
            raise ValueError(
                f"{path}, line {start + at + 1}: expected a file, a tab and its number "
                f"of samples, but found {lines[at].as_py()[:80]!r}"
            )
        names.append(clips.field("name"))
        sizes.append(clips.field("samples").cast(pa.int64()).to_numpy())
        numbers.append(start + filled + 1)
        start += len(block)
    if root is None or not sum(map(len, sizes)):
        raise ValueError(f"{path} lists no clips")
    columns = pa.concat_arrays(names), np.concatenate(sizes), np.concatenate(numbers)
    return Manifest(path, root, *columns)


def _is_clip(line: str) -> bool:
    return "\t" in line or bool(
        re.search(r"(?i)\.(wav|flac|ogg|mp3)([ ,;]+\d+)?$", line)
    )


def _root(path: Path, line: str) -> str:
    if _is_clip(line):
        raise ValueError(
            f"{path}: the first line must be the folder that holds the audio, but it "
            f"is {line[:80]!r}. Put that folder on a line before the clips, or "
            "an empty line if they have whole paths"
        )
    return line.rstrip(",;").strip('"')


class _ManifestLines(Origin):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__([manifest.path], [len(manifest.lines)])
        self._numbers = StoredArray(manifest.lines)

    def lines_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(rows), np.int64), self._numbers.array[rows]


class ManifestClips(Clips):
    """Trusts a manifest's lengths, once a sample of its clips has borne them out."""

    def __init__(self, manifest: Manifest) -> None:
        self._names, self._sizes = manifest.names, StoredArray(manifest.sizes)
        self.origin, self.folders = _ManifestLines(manifest), [manifest.root]
        sample = evenly(len(manifest.sizes), CHECKED_CLIPS)
        rates = set(map(self._checked_rate, self.files(sample), sample.tolist()))
        stretches = np.zeros(len(manifest.sizes), STRETCH)
        stretches["stated"] = stretches["frames"] = manifest.sizes
        stretches["rate"] = rates.pop() if len(rates) == 1 else self._checked_rates()
        super().__init__(self.origin, self.folders, stretches)

    def _checked_rate(self, file: AudioFile, row: int) -> int:
        with errors_from(self.origin(row)):
            try:
                header = checked_header(file)
            except FileNotFoundError:
                raise _missing(name_of(file)) from None
            self._check_length(file, row, header.frames)
        return header.rate

    def _checked_rates(self) -> np.ndarray:
        """Check the header of every clip, and return their rates."""
        listing, sizes = Path(self.origin.files[0]), self._sizes.array
        key = digest(self.content, os.path.abspath(self.folders[0]))
        rates, _, frames, _ = read_headers(listing, key, len(sizes), self.files)
        is_off = (rates == 0) | (np.abs(frames - sizes) > LENGTH_TOLERANCE * frames)
        for row in np.flatnonzero(is_off)[:1].tolist():
            self._checked_rate(self.files(np.array([row]))[0], row)
        return rates

    def check_all(self) -> None:
        others = np.flatnonzero(self._checked_rates() != self.stretches["rate"])
        for file, row in zip(self.files(others[:1]), others.tolist(), strict=False):
            with errors_from(self.origin(row)):
                self.read(file, row)

    def _check_length(self, file: AudioFile, row: int, frames: int) -> None:
        listed = self._sizes.array[row]
        if abs(frames - listed) > LENGTH_TOLERANCE * frames:
            raise ValueError(
                f"{name_of(file)} has {frames:,} samples, but its manifest says "
                f"{listed:,}. Hours, shares and --max-tokens go by the manifest, so "
                "make it again"
            )

    @cached_property
    def content(self) -> str:
        _, ends, text = self._names.buffers()
        names = hashlib.sha256(text).hexdigest(), hashlib.sha256(ends).hexdigest()
        return digest(names, hash_array(self._sizes.array))

    def cells(self, rows: np.ndarray) -> list[AudioFile]:
        return list(self._names.take(rows).to_pylist())

    def read(self, file: AudioFile, row: int) -> tuple[np.ndarray, int]:
        samples, header = read_stretch(file, 0, -1)
        if header.rate != (rate := self.stretches["rate"][row]):
            raise ValueError(
                f"{name_of(file)} has a sample rate of {header.rate}, but the clips "
                f"that were checked have {rate}, and the manifest's lengths are taken "
                "to be at that. Give the clips of each rate their own manifest, or "
                "list them in a table for `records`"
            )
        self._check_length(file, row, len(samples))
        return samples, header.rate


def _missing(path: str) -> FileNotFoundError:
    fix = "Correct that clip, or the folder on the manifest's first line"
    if not os.path.isabs(path):
        fix = (
            f"It is looked for from {os.getcwd()}; put the whole path of the audio's "
            "folder on the manifest's first line"
        )
    return FileNotFoundError(f"the manifest lists {path}, which is missing. {fix}")
