"""An audio manifest: a folder, then each clip's file and number of samples."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.cache.entries import entry_holding
from fairseq_ext.core.errors import printable_errors
from fairseq_ext.formats.texts import FileText

# A file name may not hold a tab, so `a.wav <tab> 16,000` is refused, and not read
# as 0 samples. A table library may add quotes, or write 16000.0.
_CLIP = r'^"?(?P<name>[^\t]*[^\t ,;"])[\t ,;"]+(?P<samples>\d{1,18})(?:\.0)?"?$'


class Manifest(NamedTuple):
    path: Path
    #: The number of samples in each clip.
    sizes: np.ndarray
    #: A file of the same name and rows in the exact form that fairseq reads.
    clean: Path


@printable_errors()
def read_manifest(path: Path) -> Manifest:
    """Check a manifest. Blank lines, a byte-order mark and any separator are fine."""
    if not path.is_file():
        present = sorted(other.name for other in path.parent.glob("*.tsv"))
        raise FileNotFoundError(
            f"{path} does not exist; the folder has "
            f"{', '.join(present[:12]) or 'no .tsv file'}"
        )
    text, sizes, start = bytearray(), [np.empty(0, np.int64)], 0
    for block in FileText(path).blocks():
        lines = pc.utf8_trim(block, " \t\r")
        filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
        if len(filled) and not text:
            first = lines[filled[0]].as_py()
            if start + filled[0] > 0 and _is_clip(first):
                text += b"\n"  # The folder's line is empty: the clips have whole paths.
            else:
                text += _root(path, first).encode() + b"\n"
                filled = filled[1:]
        clips = pc.extract_regex(lines.take(filled), _CLIP)
        if clips.null_count:
            at = filled[pc.index(clips.is_null(), True).as_py()]
            raise ValueError(
                f"{path}, line {start + at + 1}: expected a file, a tab and its number "
                f"of samples, but found {lines[at].as_py()[:80]!r}"
            )
        names, samples = clips.flatten()
        sizes.append(samples.cast(pa.int64()).to_numpy())
        rows = zip(names.to_pylist(), sizes[-1].tolist(), strict=True)
        text += "".join(f"{name}\t{size}\n" for name, size in rows).encode()
        start += len(block)
    if not sum(map(len, sizes)):
        raise ValueError(f"{path} lists no clips")
    clean = path
    if text != path.read_bytes():
        key = hashlib.sha256(path.name.encode() + text).hexdigest()[:32]
        clean = entry_holding("manifests", key, {path.name: bytes(text)}) / path.name
    return Manifest(path, np.concatenate(sizes), clean)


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
