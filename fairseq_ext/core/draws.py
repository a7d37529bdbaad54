"""Drawing rows and runs at random, by a hash, so that no generator is needed."""

from __future__ import annotations

import numpy as np

from fairseq_ext.core.hashing import scramble
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.core.rules import exact

#: Every value of noise is below this.
NOISE_RANGE = 1 << 32


def threshold_of(chance: float, what: str) -> int:
    """Return the value that noise falls below with this probability."""
    fraction = exact(chance, what)
    if fraction > 1:
        raise ValueError(f"{what} is a probability, from 0 to 1, not {chance}")
    return int(fraction * NOISE_RANGE)


def row_noise(key: int, rows: np.ndarray) -> np.ndarray:
    """Return a uniform int64 below ``NOISE_RANGE`` for each row's number."""
    return scramble(scramble(rows, key), key ^ 0xC2B2AE3D27D4EB4F).astype(np.int64)


def running_sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return cumulative sums that begin again with each run of ``counts`` values."""
    sums = offsets_of(values)
    return sums[1:] - sums[offsets_of(counts)[:-1]].repeat(counts)
