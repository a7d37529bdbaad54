"""A keyed permutation of ``range(n)`` that needs no table."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fairseq_ext.core.hashing import key_of, scramble

_ROUNDS = 2
#: Up to this size a table is used after all: see ``_table``.
_TABLE_ROWS = 1024
_ODD = {
    32: (0x9E3779B1, 0x85EBCA6B),
    64: (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9),
}


def permute(positions: np.ndarray, size: int, key: int) -> np.ndarray:
    """Return the values at ``positions`` of one permutation of ``range(size)``."""
    if size <= _TABLE_ROWS:
        return _table(size, key).take(positions).astype(np.int64)
    return _walked(_network(size, key).forward, positions, size)


def positions_in(values: np.ndarray, size: int, key: int) -> np.ndarray:
    """Return where some values stand in that permutation: the inverse of it."""
    if size <= _TABLE_ROWS:
        return _table(size, key).argsort().take(values)
    return _walked(_network(size, key).backward, values, size)


def _walked(
    network: Callable[[np.ndarray], np.ndarray], numbers: np.ndarray, size: int
) -> np.ndarray:
    values = network(numbers)
    # The network permutes a range that is larger than `size` by less than its square
    # root. Applying it again to the values outside (cycle walking) keeps a bijection.
    while values.max(initial=0) >= size:
        outside = values >= size
        values[outside] = network(values[outside])
    return values.astype(np.int64)


@lru_cache(maxsize=4096)
def _table(size: int, key: int) -> np.ndarray:
    """Permute a short range by sorting hashes: a network of a few bits mixes badly."""
    return scramble(np.arange(size), key).argsort().astype(np.uint16)


class _Feistel:
    """A Feistel network on the high and the low half of a number.

    The low half ranges over a power of two. The high half ranges over just enough
    values, ``highs``, to cover ``size``.
    """

    def __init__(self, size: int, key: int) -> None:
        width = 32 if size < 1 << 31 else 64
        self.word = word = np.dtype(f"u{width // 8}").type
        low_bits = (size - 1).bit_length() // 2
        self.low_bits, self.half = word(low_bits), word(width // 2)
        self.to_low = word(width - low_bits)
        self.low_mask = word((1 << low_bits) - 1)
        self.highs = word(((size - 1) >> low_bits) + 1)
        self.odd = [word(odd) for odd in _ODD[width]]
        keys = [word(key_of(key, n) % (1 << width)) for n in range(2 * _ROUNDS)]
        self.keys = list(zip(keys[::2], keys[1::2], strict=True))

    def _hash(self, values: np.ndarray, key: np.unsignedinteger) -> np.ndarray:
        mixed = values + key
        mixed *= self.odd[0]
        mixed ^= mixed >> self.half
        mixed *= self.odd[1]
        return mixed

    def _high_step(self, low: np.ndarray, key: np.unsignedinteger) -> np.ndarray:
        step = self._hash(low, key)
        step >>= self.half
        step *= self.highs
        step >>= self.half
        return step

    def _low_step(self, high: np.ndarray, key: np.unsignedinteger) -> np.ndarray:
        step = self._hash(high, key)
        step >>= self.to_low
        return step

    def forward(self, positions: np.ndarray) -> np.ndarray:
        low = positions.astype(self.word)
        high = low >> self.low_bits
        low &= self.low_mask
        for first, second in self.keys:
            high += self._high_step(low, first)
            # Unsigned subtraction wraps, so this is high % highs without dividing.
            np.minimum(high, high - self.highs, out=high)
            low ^= self._low_step(high, second)
        high <<= self.low_bits
        high |= low
        return high

    def backward(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(self.word)
        high, low = values >> self.low_bits, values & self.low_mask
        for first, second in reversed(self.keys):
            low ^= self._low_step(high, second)
            high -= self._high_step(low, first)
            np.minimum(high, high + self.highs, out=high)
        return high << self.low_bits | low


_network = lru_cache(maxsize=4096)(_Feistel)
