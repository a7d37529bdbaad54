"""128-bit hashes of rows, and finding the rows that repeat.

Among a billion different rows, the chance that any two share a hash is about 1e-21.
Hashes are arrays of uint64 with shape (rows, 2).
"""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from fairseq_ext.cache.entries import (
    cached_entry,
    progress_bar,
    scratch_folder,
)
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.files import map_file
from fairseq_ext.core.ragged import by_part, offsets_of, ranges
from fairseq_ext.formats.texts import Text

# Raise this whenever the same text would give another hash.
HASHES_VERSION = 2
_BUCKET_ROWS, _MAX_BUCKETS = 1 << 20, 1024
_ODD = np.uint64(0x9E3779B97F4A7C17)
# White space, as str.split sees it, other than single spaces between words.
_IRREGULAR_SPACE = (
    r"^ | $|  |[\t-\r\x1c-\x1f\x85\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}"
    r"\x{202f}\x{205f}\x{3000}]"
)
_IGNORED_CHARACTERS = {"punctuation": r"\p{P}", "digits": r"\p{Nd}"}
# Text is in NFC unless it has one of these: a combining mark, a letter that composes
# (Hangul's jamo, Kirat Rai's vowels), or a character that NFC always replaces.
_MAYBE_NOT_NFC = (
    r"[\p{M}\x{1161}-\x{11c2}\x{16d63}-\x{16d6a}\x{374}\x{37e}\x{387}\x{958}-\x{b5d}"
    r"\x{f43}-\x{f69}\x{1f71}-\x{2001}\x{2126}-\x{212b}\x{2329}\x{232a}\x{2adc}"
    r"\x{f900}-\x{fb4e}\x{1d15e}-\x{1d1c0}\x{2f800}-\x{2fa1d}]"
)


def _hashed(rows: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(map(xxh3_128_digest, rows)), "<u8").reshape(-1, 2)


#: The hash of a text that is empty, or all white space.
BLANK = _hashed([b""])


def _matching(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.flatnonzero(np.asarray(pc.match_substring_regex(cells, pattern)))


def _caseless(text: str) -> str:
    """Fold case, and make one letter of Turkish's dotted and dotless i."""
    dotless, dotted = "\N{LATIN SMALL LETTER DOTLESS I}", "i\N{COMBINING DOT ABOVE}"
    return text.casefold().replace(dotless, "i").replace(dotted, "i")


def hash_texts(cells: pa.Array, ignore: Collection[str] = ()) -> np.ndarray:
    """Hash texts, overlooking white space, Unicode form and the names in ``ignore``.

    Args:
        ignore: Any of ``case``, ``punctuation`` and ``digits``.
    """
    removed = "".join(_IGNORED_CHARACTERS.get(name, "") for name in ignore)
    if removed:
        cells = pc.replace_substring_regex(cells, f"[{removed}]+", "")
    if "case" in ignore:
        cells = pa.array(map(_caseless, cells.to_pylist()), pa.large_string())
    rows = cells.view(pa.large_binary()).to_numpy(zero_copy_only=False)
    for at in _matching(cells, f"{_IRREGULAR_SPACE}|{_MAYBE_NOT_NFC}"):
        words = unicodedata.normalize("NFC", rows[at].decode()).split()
        rows[at] = " ".join(words).encode()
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
    """Return, for each of ``hashes``, whether ``known`` has it."""

    def as_arrow(array: np.ndarray) -> pa.Array:
        data = pa.py_buffer(np.ascontiguousarray(array))
        return pa.Array.from_buffers(pa.binary(16), len(array), [None, data])

    return np.asarray(pc.is_in(as_arrow(hashes), as_arrow(known)))


class TextHashes:
    """The hashes of several texts' rows, kept in one cache entry for each file."""

    def __init__(self, texts: Sequence[Text], ignore: Collection[str] = ()) -> None:
        self._entries = shared_map(lambda text: _row_entry(text, ignore), texts)
        sizes = [(entry / "hashes").stat().st_size // 16 for entry in self._entries]
        self._starts = offsets_of(sizes)

    def take(self, rows: np.ndarray) -> np.ndarray:
        hashes = np.empty((len(rows), 2), np.uint64)
        for number, places, inner in by_part(self._starts, rows):
            hashes[places] = _stored_hashes(self._entries[number]).take(inner, axis=0)
        return hashes


class LineHashes:
    """The hashes of the lines within each row, for rows that are documents.

    Blank lines are left out. Each file has one cache entry.
    """

    def __init__(self, texts: Sequence[Text], ignore: Collection[str] = ()) -> None:
        self._entries = shared_map(lambda text: _line_entry(text, ignore), texts)
        sizes = [(entry / "bounds").stat().st_size // 16 for entry in self._entries]
        self._starts = offsets_of(sizes)

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the hashes of the rows' lines, and each line's place in ``rows``."""
        hashes, owners = [BLANK[:0]], [np.empty(0, np.int64)]
        for number, places, inner in by_part(self._starts, rows):
            entry = self._entries[number]
            bounds = map_file(entry / "bounds").view("<i8").reshape(-1, 2)
            starts, counts = bounds.take(inner, axis=0).T
            hashes.append(_stored_hashes(entry).take(ranges(starts, counts), axis=0))
            owners.append(np.arange(len(rows))[places].repeat(counts))
        return np.concatenate(hashes), np.concatenate(owners)


def _stored_hashes(entry: Path) -> np.ndarray:
    return map_file(entry / "hashes").view("<u8").reshape(-1, 2)


def _row_entry(text: Text, ignore: Collection[str]) -> Path:
    def build(folder: Path) -> None:
        bar = progress_bar("hashing", text.file, text.size)
        with bar, open(folder / "hashes", "wb") as file:
            for cells in text.blocks(bar.update):
                file.write(hash_texts(cells, ignore).tobytes())

    key = digest(HASHES_VERSION, text.content, sorted(ignore))
    return cached_entry("hashes", key, build, [text.file])


def _line_entry(text: Text, ignore: Collection[str]) -> Path:
    """Store the lines' hashes, and each row's first line and number of lines."""

    def build(folder: Path) -> None:
        written = 0
        with (
            progress_bar("hashing", text.file, text.size) as bar,
            open(folder / "hashes", "wb") as hashes,
            open(folder / "bounds", "wb") as bounds,
        ):
            for cells in text.blocks(bar.update):
                lines = pc.split_pattern(cells, "\n")
                has_text = pc.not_equal(pc.utf8_trim_whitespace(lines.flatten()), "")
                offsets = offsets_of(np.asarray(has_text))[np.asarray(lines.offsets)]
                table = np.column_stack([written + offsets[:-1], np.diff(offsets)])
                bounds.write(table.astype("<i8").tobytes())
                kept = lines.flatten().filter(has_text)
                hashes.write(hash_texts(kept, ignore).tobytes())
                written += len(kept)

    key = digest(HASHES_VERSION, text.content, sorted(ignore), "lines")
    return cached_entry("hashes", key, build, [text.file])


def repeats(blocks: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """Mark each of the ``rows`` whose hash an earlier row has.

    The hashes are partitioned into files by their first bits, so that equal ones meet
    in a file that is small enough to sort. Memory holds one file, and a byte a row.
    """
    buckets = min(rows // _BUCKET_ROWS + 1, _MAX_BUCKETS)
    bounds = np.array([(n << 64) // buckets for n in range(1, buckets)], np.uint64)
    is_repeat, start = np.ones(rows, bool), 0
    with scratch_folder("selections") as folder:
        for hashes in blocks:
            numbers = np.arange(start, start + len(hashes), dtype=np.uint64)
            start += len(hashes)
            # Dropping a block's own repeats keeps a very common row's file small.
            table = _first_occurrences(np.column_stack([hashes, numbers]))
            for n, part in enumerate(np.split(table, table[:, 0].searchsorted(bounds))):
                with open(folder / str(n), "ab") as file:
                    file.write(part.tobytes())
        for path in folder.iterdir():
            table = _first_occurrences(np.fromfile(path, np.uint64).reshape(-1, 3))
            is_repeat[table[:, 2].view(np.int64)] = False
    return is_repeat


def _first_occurrences(table: np.ndarray) -> np.ndarray:
    """Keep each hash's lowest row, in a table of (high half, low half, row).

    The result is sorted by the high half.
    """
    if not len(table):
        return table
    table = table.take(table[:, 0].argsort(), axis=0)
    high_differs = table[1:, 0] != table[:-1, 0]
    low_differs = table[1:, 1] != table[:-1, 1]
    if (low_differs & ~high_differs).any():
        # Two hashes share their high half. Only this rare case needs the slow sort.
        table = table.take(np.lexsort((table[:, 1], table[:, 0])), axis=0)
        low_differs = table[1:, 1] != table[:-1, 1]
    starts = np.flatnonzero(np.concatenate([[True], high_differs | low_differs]))
    firsts = table.take(starts, axis=0)
    firsts[:, 2] = np.minimum.reduceat(table[:, 2], starts)
    return firsts
