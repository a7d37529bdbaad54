"""Drawing rows and runs at random, by a hash, so that no generator is needed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from fairseq_ext.core.hashing import key_of, scramble, token_noise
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


def run_noise(key: int, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return ``counts`` values of noise for each row. A row's values all differ."""
    return token_noise(key, rows, offsets_of(counts)[:-1], counts)


def below(noise: np.ndarray, limits: np.ndarray | int) -> np.ndarray:
    """Turn noise into whole numbers, uniform from 0 to just below ``limits``."""
    return (noise.astype(np.int64) * limits) >> 32


def rounded(values: np.ndarray, key: int, rows: np.ndarray) -> np.ndarray:
    """Round each row's value up or down at random, so that the mean is exact."""
    return (values + row_noise(key, rows) / NOISE_RANGE).astype(np.int64)


def shuffled_runs(key: int, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return an order that shuffles each row's run of ``counts`` values."""
    owners = np.arange(len(rows)).repeat(counts)
    return ((owners << 32) | run_noise(key, rows, counts)).argsort()


def drawn_places(
    key: int, rows: np.ndarray, counts: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Draw ``wanted`` of each row's ``counts`` places, none twice.

    The places of all rows are numbered end to end, and returned in ascending order.
    """
    offsets = offsets_of(counts)
    is_taken = np.zeros(offsets[-1], bool)
    # A place that comes up twice is drawn again. So that this is rare, a row that wants
    # most of its places draws those that it leaves.
    wants_most = 2 * wanted > counts
    missing = np.where(wants_most, counts - wanted, wanted)
    short = np.arange(len(rows))
    for attempt in itertools.count():
        short = short[missing[short] > 0]
        if not len(short):
            break
        draws, starts = missing[short], offsets[short]
        noise = run_noise(key_of(key, attempt), rows[short], draws)
        places = starts.repeat(draws) + below(noise, counts[short].repeat(draws))
        places.sort()
        is_repeat = is_taken[places]
        is_repeat[1:] |= places[1:] == places[:-1]
        is_taken[places] = True
        missing[short] = np.add.reduceat(is_repeat, offsets_of(draws)[:-1], dtype=int)
    return np.flatnonzero(is_taken ^ wants_most.repeat(counts))


def bounds_of(weights: np.ndarray | Sequence[float]) -> np.ndarray:
    """Return bounds for :func:`weighted`, which draws by these weights."""
    totals = np.cumsum(weights)
    return (totals / totals[-1] * NOISE_RANGE).astype(np.int64)


def weighted(noise: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Turn noise into the numbers of the weights that ``bounds`` were made from."""
    return bounds.searchsorted(noise, "right")
