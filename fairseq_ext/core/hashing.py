"""Randomness as a pure function of a key and a counter.

Checkpoints depend on these values: a change moves every saved data position.
"""

from __future__ import annotations

import hashlib

import numpy as np

# Odd multipliers, so that multiplying modulo 2**32 is a bijection.
_ODD = (0x7FEB352D, 0x846CA68B)


def key_of(*parts: int | str) -> int:
    """Return a 64-bit key that depends on every part, the same in every process."""
    text = "\0".join(
        part if isinstance(part, str) else str(int(part)) for part in parts
    )
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(values: np.ndarray, key: int) -> np.ndarray:
    """Return a keyed bijection of the values' low 32 bits, as a new uint32 array."""
    mixed = values.astype(np.uint32)
    mixed += np.uint32(key & 0xFFFFFFFF)
    mixed *= np.uint32(_ODD[0])
    mixed ^= mixed >> 16
    mixed += np.uint32(key >> 32)
    mixed *= np.uint32(_ODD[1])
    mixed ^= mixed >> 16
    mixed *= np.uint32(_ODD[0])
    return mixed


def token_noise(
    key: int, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return a uniform uint32 for each token of packed rows.

    Each depends on the key, the row's number and the token's position in its row,
    and not on which other rows are asked for.
    """
    first = scramble(rows, key) - starts.astype(np.uint32)
    counters = first.repeat(lengths)
    counters += np.arange(len(counters), dtype=np.uint32)
    return scramble(counters, key ^ 0x9E3779B97F4A7C15)
