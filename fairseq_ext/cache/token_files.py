"""Token files in the cache: several read as one, and copies for fairseq's loaders."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.indexed import IndexedFile, IndexedWriter
from fairseq_ext.core.lengths import blocks
from fairseq_ext.core.ragged import Ragged, offsets_of

# The values that IndexedFile.checksum uses. Saved positions depend on them.
_CHECKED_BYTES, _PAGE_BYTES, _PAGES = 1 << 22, 4096, 64
_BLOCK_ROWS = 4096


def open_tokens(prefixes: Sequence[str]) -> IndexedFile | JoinedFiles:
    return IndexedFile(prefixes[0]) if len(prefixes) == 1 else JoinedFiles(prefixes)


def by_part(
    starts: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Group rows by the part they lie in, given where each part starts.

    Yields the part's number, the positions in ``rows``, and the rows within the part.
    """
    parts = starts.searchsorted(rows, "right") - 1
    order = parts.argsort(kind="stable")
    numbers, firsts = np.unique(parts[order], return_index=True)
    for number, places in zip(numbers, np.split(order, firsts[1:]), strict=False):
        yield int(number), places, rows[places] - starts[number]


class JoinedFiles:
    """Several token files behind the interface of one ``IndexedFile``, with no copy."""

    def __init__(self, prefixes: Sequence[str]) -> None:
        self._files = [IndexedFile(prefix) for prefix in prefixes]
        self._starts = offsets_of([len(file) for file in self._files])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return JoinedFiles, ([file.prefix for file in self._files],)

    @cached_property
    def _lengths(self) -> np.ndarray:
        """All lengths, in a byte or two a row: planning reads them in any order."""
        parts = (file.lengths(np.arange(len(file))) for file in self._files)
        return np.concatenate(
            [part.astype(np.min_scalar_type(part.max(initial=0))) for part in parts]
        )

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._lengths.take(rows).astype(np.int32)

    def read(self, rows: np.ndarray) -> Ragged:
        groups = list(by_part(self._starts, rows))
        parts = [self._files[number].read(inner) for number, _, inner in groups]
        if len(parts) < 2:
            return parts[0] if parts else self._files[0].read(rows)
        order = np.concatenate([places for _, places, _ in groups])
        return Ragged.concatenate(parts).take(order.argsort())

    @cached_property
    def checksum(self) -> int:
        """The checksum that one file of all these tokens would have."""
        parts = [file.tokens.view(np.uint8) for file in self._files]
        starts = offsets_of([len(part) for part in parts])
        value = sum(len(file.tokens) for file in self._files) & 0xFFFFFFFF
        if starts[-1] > _CHECKED_BYTES:
            pages = np.linspace(0, starts[-1] - _PAGE_BYTES, _PAGES).astype(np.int64)
            places = (pages[:, None] + np.arange(_PAGE_BYTES)).ravel()
            parts = [parts[n][inner] for n, _, inner in by_part(starts, places)]
        for part in parts:
            value = zlib.crc32(part.data, value)
        return value

    @cached_property
    def prefix(self) -> str:
        """A ``.bin``/``.idx`` pair of all the rows, written if stock code needs it."""

        def build(folder: Path) -> None:
            symbols = np.iinfo(self._files[0].tokens.dtype).max // 2
            with IndexedWriter(folder / "tokens0", symbols) as writer:
                for file in self._files:
                    writer.write(file.tokens, file.lengths(np.arange(len(file))))

        paths = [Path(file.prefix) for file in self._files]
        key = digest([path.parts[-2:] for path in paths])
        return str(cached_entry("joined", key, build) / "tokens0")


def copy_of_rows(
    read: Callable[[np.ndarray], Ragged], rows: int, vocabulary_size: int
) -> str:
    """Return the prefix of a ``.bin``/``.idx`` pair that holds the given rows.

    Args:
        read: From the numbers of some rows to their tokens.
        rows: How many rows there are.
    """

    def build(folder: Path) -> None:
        with IndexedWriter(folder / "lines", vocabulary_size) as writer:
            for tokens in map(read, blocks(0, rows, _BLOCK_ROWS)):
                writer.write(tokens.flat(), tokens.lengths)

    key = _rows_key(map(read, blocks(0, rows, _BLOCK_ROWS)), vocabulary_size)
    return str(cached_entry("lines", key, build) / "lines")


def _rows_key(row_blocks: Iterable[Ragged], vocabulary_size: int) -> str:
    hasher = hashlib.sha256(str(vocabulary_size).encode())
    for tokens in row_blocks:
        for array in (tokens.lengths, tokens.flat()):
            hasher.update(array.astype(np.int64).data)
    return hasher.hexdigest()[:32]
