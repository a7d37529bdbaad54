"""128-bit hashes of rows, and finding the rows that repeat.

Among a billion different rows, the chance that any two share a hash is about 1e-21.
Hashes are arrays of uint64 with shape (rows, 2).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from fairseq_ext.cache.entries import cached_entry, progress_bar, scratch_folder
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.cache.token_files import by_part
from fairseq_ext.core.files import map_file
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.texts import Text

# Raise this whenever the same text would give another hash.
HASHES_VERSION = 1
_BUCKET_ROWS, _MAX_BUCKETS = 1 << 20, 1024
_ODD = np.uint64(0x9E3779B97F4A7C17)
# White space, as str.split sees it, other than single spaces between words.
_ODD_SPACE = (
    r"^ | $|  |[\t-\r\x1c-\x1f\x85\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}"
    r"\x{202f}\x{205f}\x{3000}]"
)


def _hashed(rows: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(map(xxh3_128_digest, rows)), "<u8").reshape(-1, 2)


def hash_texts(cells: pa.Array) -> np.ndarray:
    """Texts that differ only in the kind or amount of white space hash alike."""
    rows = cells.view(pa.large_binary()).to_numpy(zero_copy_only=False)
    for at in np.flatnonzero(np.asarray(pc.match_substring_regex(cells, _ODD_SPACE))):
        rows[at] = " ".join(rows[at].decode().split()).encode()
    return _hashed(rows)


def hash_numbers(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash rows of numbers, which lie end to end in ``values``."""
    data = values.astype("<f8" if values.dtype.kind == "f" else "<i8")
    buffers = [None, pa.py_buffer(8 * offsets_of(lengths)), pa.py_buffer(data)]
    rows = pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)
    return _hashed(rows.to_numpy(zero_copy_only=False))


def combined(fields: Sequence[np.ndarray]) -> np.ndarray:
    """Return a hash of each row from those of its fields, whose order counts."""
    total = fields[0]
    for hashes in fields[1:]:
        total = total * _ODD + hashes
    return total


def is_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    def as_arrow(array: np.ndarray) -> pa.Array:
        data = pa.py_buffer(np.ascontiguousarray(array))
        return pa.Array.from_buffers(pa.binary(16), len(array), [None, data])

    return np.asarray(pc.is_in(as_arrow(hashes), as_arrow(known)))


class TextHashes:
    """The hashes of several texts' rows, kept in one cache entry for each file."""

    def __init__(self, texts: Sequence[Text]) -> None:
        self._files = shared_map(_hashes_file, texts)
        self._starts = offsets_of([file.stat().st_size // 16 for file in self._files])

    def take(self, rows: np.ndarray) -> np.ndarray:
        hashes = np.empty((len(rows), 2), np.uint64)
        for number, places, inner in by_part(self._starts, rows):
            stored = map_file(self._files[number]).view("<u8").reshape(-1, 2)
            hashes[places] = stored.take(inner, axis=0)
        return hashes


def _hashes_file(text: Text) -> Path:
    def build(folder: Path) -> None:
        bar = progress_bar("hashing", text.file, text.size)
        with bar, open(folder / "hashes", "wb") as file:
            for cells in text.blocks(bar.update):
                file.write(hash_texts(cells).tobytes())

    key = digest(HASHES_VERSION, text.content)
    return cached_entry("hashes", key, build, [text.file]) / "hashes"


def repeats(blocks: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """Mark each of the ``rows`` whose hash an earlier one has.

    The hashes are dealt into files by their first bits, so that equal ones meet in a
    file that is small enough to sort. Memory holds one file, and a byte for each row.
    """
    buckets = min(rows // _BUCKET_ROWS + 1, _MAX_BUCKETS)
    bounds = np.array([(n << 64) // buckets for n in range(1, buckets)], np.uint64)
    is_repeat, start = np.ones(rows, bool), 0
    with scratch_folder("selections") as folder:
        for hashes in blocks:
            numbers = np.arange(start, start + len(hashes), dtype=np.uint64)
            start += len(hashes)
            # Thinned out here, one row repeated endlessly cannot flood its file.
            table = _firsts(np.column_stack([hashes, numbers]))
            for n, part in enumerate(np.split(table, table[:, 0].searchsorted(bounds))):
                with open(folder / str(n), "ab") as file:
                    file.write(part.tobytes())
        for path in folder.iterdir():
            table = _firsts(np.fromfile(path, np.uint64).reshape(-1, 3))
            is_repeat[table[:, 2].view(np.int64)] = False
    return is_repeat


def _firsts(table: np.ndarray) -> np.ndarray:
    """From (hash, hash, row) triples, return each hash with its lowest row, sorted."""
    if not len(table):
        return table
    table = table.take(table[:, 0].argsort(), axis=0)
    high, low = (table[1:, half] != table[:-1, half] for half in (0, 1))
    if (low & ~high).any():  # Only now does the slow sort on both halves matter.
        table = table.take(np.lexsort((table[:, 1], table[:, 0])), axis=0)
        low = table[1:, 1] != table[:-1, 1]
    starts = np.flatnonzero(np.concatenate([[True], high | low]))
    firsts = table.take(starts, axis=0)
    firsts[:, 2] = np.minimum.reduceat(table[:, 2], starts)
    return firsts
