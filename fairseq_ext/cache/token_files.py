"""Copies of rows in the cache, for those of fairseq's loaders that read a file."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.core.indexed import IndexedWriter
from fairseq_ext.core.lengths import blocks
from fairseq_ext.core.ragged import Ragged

_BLOCK_ROWS = 4096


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
