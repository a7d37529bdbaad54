"""The order in which rows are cut into batches."""

from __future__ import annotations

import sys

import numpy as np

from fairseq_ext.core.hashing import scramble, unscramble
from fairseq_ext.core.lengths import BLOCK_ROWS, Lengths, in_fairseq_order, longest

MAX_ROWS = (1 << 31) - 1
#: Rows this long sort as equals, and their lengths cannot be read from the keys.
MAX_KEYED_LENGTH = (1 << 24) - 1
_LOW, _HIGH = (0, 1) if sys.byteorder == "little" else (1, 0)


class CompactOrder:
    """Sorts rows by their longer side, then by the difference between the sides.

    The difference runs up for one length and down for the next, so a batch that
    spans two lengths still holds rows of one shape. Each row is one 64-bit word: 24
    bits of length, 8 of difference, and its index. With a ``key`` the index is
    scrambled, which shuffles ties and can be undone, so one sort does everything.
    """

    def __init__(self, rows: int, key: int | None) -> None:
        if rows > MAX_ROWS:
            raise ValueError(
                f"an epoch of {rows:,} rows is more than fairseq's limit of "
                f"{MAX_ROWS:,}. Set epoch_size on the mix"
            )
        self._words = np.empty(rows, np.uint64)
        self._count = 0
        self._key = key

    def add(self, indices: np.ndarray, lengths: Lengths) -> int:
        """Take in some rows, and return a checksum of their indices and lengths."""
        length = longest(lengths)
        if length.max(initial=0) > MAX_KEYED_LENGTH:
            length = np.minimum(length, MAX_KEYED_LENGTH)
        high = length.astype(np.uint32)
        if len(lengths) > 1:
            first, second, *_ = in_fairseq_order(lengths).values()
            difference = np.subtract(first, second, dtype=np.int32, casting="unsafe")
            difference += 128
            difference.clip(0, 255, out=difference)
            backwards = high & 1
            backwards *= 255
            backwards ^= difference.view(np.uint32)
            high <<= 8
            high |= backwards
        else:
            high <<= 8
        key = self._key
        low = indices.astype(np.uint32) if key is None else scramble(indices, key)
        halves = self._halves()[self._count : self._count + len(indices)]
        halves[:, _LOW], halves[:, _HIGH] = low, high
        self._count += len(indices)
        low |= 1
        low *= high
        return int(low.sum(dtype=np.uint32))

    def _halves(self) -> np.ndarray:
        return self._words.view(np.uint32).reshape(-1, 2)

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted indices (int64) and each one's longer side (int32)."""
        words = self._words[: self._count]
        words.sort()
        indices, lengths = words.view(np.int64), np.empty(len(words), np.int32)
        for start in range(0, len(words), BLOCK_ROWS):
            part = slice(start, start + BLOCK_ROWS)
            lengths[part] = words[part] >> 40
            low = words[part].astype(np.uint32)
            indices[part] = low if self._key is None else unscramble(low, self._key)
        return indices, lengths


def stock_order(
    lengths: Lengths, layout: str, random: np.random.RandomState | None
) -> np.ndarray:
    """Return the order that the stock dataset of this batch layout would give."""
    columns = list(in_fairseq_order(lengths).values())
    rows = len(columns[0])
    order = np.arange(rows) if random is None else random.permutation(rows)
    if layout == "language_model":
        return np.lexsort([order, columns[0]])
    if layout == "classification":
        return order.argsort()
    for column in reversed(columns[:2]):
        # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
        keys = column.astype(np.uint16) if column.max(initial=0) < 1 << 16 else column
        order = order[keys[order].argsort(kind="stable")]
    return order
