"""Rows of unequal length, held in one flat array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

#: A pass over so many tokens costs less than choosing some of them.
_SMALL_TOKENS = 1 << 15
#: The size of the table in which ``part_of`` looks rows up.
_BUCKETS = 1 << 12


def offsets_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return where each of ``n`` consecutive runs starts, then the end: ``n + 1``."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return ``arange(start, start + length)`` for each pair, joined."""
    ends = np.add.accumulate(lengths, dtype=np.int64)
    positions: np.ndarray = (starts + (lengths - ends)).repeat(lengths)
    positions += np.arange(len(positions))
    return positions


@lru_cache(maxsize=32)
def _part_table(ends: bytes) -> tuple[np.ndarray, int]:
    """Return the part of each stretch of ``1 << shift`` rows, or -1, and ``shift``."""
    bounds = np.frombuffer(ends, np.int64)
    shift = (int(bounds[-1]) // _BUCKETS).bit_length()
    firsts = bounds.searchsorted(np.arange(_BUCKETS + 1) << shift, "right")
    return np.where(firsts[:-1] == firsts[1:], firsts[:-1], -1), shift


def part_of(starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the part that each row lies in, given ``offsets_of`` the parts' sizes."""
    ends = starts[1:]
    if len(rows) * len(ends) < _BUCKETS:
        return ends.searchsorted(rows, "right")
    # A search costs many times a look-up, and few stretches of rows span two parts.
    table, shift = _part_table(ends.tobytes())
    parts: np.ndarray = table.take(rows >> shift)
    [unsure] = (parts < 0).nonzero()
    parts[unsure] = ends.searchsorted(rows[unsure], "right")
    return parts


def by_part(
    starts: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Group rows by the part they lie in, given where each part starts.

    Yields the part's number, the positions in ``rows``, and the rows within the part.
    """
    parts = starts.searchsorted(rows, "right") - 1
    order = parts.argsort(kind="stable")
    counts, stop = np.bincount(parts), 0
    for number in counts.nonzero()[0].tolist():
        start, stop = stop, stop + counts[number]
        places = order[start:stop]
        yield number, places, rows[places] - starts[number]


def slices(data: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """Return a matrix whose rows are ``data[start : start + width]``.

    Each slice is viewed as one opaque item, so that NumPy copies it in one step.
    """
    if not width:
        return np.empty((len(starts), 0), data.dtype)
    size = data.itemsize
    items = np.ndarray((len(data) - width + 1,), f"V{width * size}", data, 0, (size,))
    matrix: np.ndarray = items[starts].view(data.dtype).reshape(-1, width)
    return matrix


@lru_cache(maxsize=256)
def _padding_masks(width: int, left: bool) -> np.ndarray:
    """Return a boolean array whose slices of ``width`` are padding masks."""
    return np.repeat([left, not left], width)


@lru_cache(maxsize=256, typed=True)
def dtype_holding(dtype: np.dtype, token: int) -> np.dtype:
    """Return the narrowest dtype for both the values of ``dtype`` and ``token``."""
    wider = np.promote_types(dtype, np.min_scalar_type(token))
    # For uint64 and a negative token, NumPy gives floats, which would round.
    return np.dtype(np.int64) if dtype.kind == "u" and wider.kind == "f" else wider


class Ragged:
    """Row ``i`` is ``data[starts[i] : starts[i] + lengths[i]]``.

    Rows may lie anywhere in ``data``, which can be a whole memory-mapped corpus, so
    choosing, reordering and shortening rows copies no token. ``data`` is never
    written to.
    """

    __slots__ = ("data", "is_packed", "lengths", "starts")

    def __init__(
        self, data: np.ndarray, lengths: np.ndarray, starts: np.ndarray | None = None
    ) -> None:
        self.data = data
        self.lengths = lengths
        self.is_packed = starts is None
        self.starts = offsets_of(lengths)[:-1] if starts is None else starts

    @classmethod
    def from_rows(cls, rows: Sequence[np.ndarray]) -> Ragged:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        filled = [row for row in rows if len(row)]
        return cls(np.concatenate(filled or [np.empty(0, np.int64)]), lengths)

    @classmethod
    def concatenate(cls, parts: Sequence[Ragged]) -> Ragged:
        """Return the rows of all ``parts``, one part after another."""
        return cls(
            np.concatenate([part.flat() for part in parts]),
            np.concatenate([part.lengths for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, np.ndarray]]:
        return Ragged, (self.flat(), self.lengths)

    def row(self, index: int) -> np.ndarray:
        start = self.starts[index]
        return self.data[start : start + self.lengths[index]]

    def take(self, rows: np.ndarray | slice) -> Ragged:
        return Ragged(self.data, self.lengths[rows], self.starts[rows])

    def flat(self) -> np.ndarray:
        """Return the tokens of all rows, in order, with nothing between them."""
        if self.is_packed:
            return self.data
        return self.data.take(ranges(self.starts, self.lengths))

    def packed(self) -> Ragged:
        """Return the same rows, stored in order with nothing between them."""
        return self if self.is_packed else Ragged(self.flat(), self.lengths)

    def compact(self) -> Ragged:
        """Return the same rows, in ``data`` of which they are a good part."""
        is_small = len(self.data) <= _SMALL_TOKENS
        if is_small or len(self.data) <= 4 * self.lengths.sum():
            return self
        return self.packed()

    def lengths_without(self, token: int) -> np.ndarray:
        """Return how many of each row's tokens are not ``token``."""
        rows = self.compact()
        [places] = (rows.data == token).nonzero()
        if not len(places):
            return rows.lengths
        ends = places.searchsorted(rows.starts + rows.lengths)
        return rows.lengths - (ends - places.searchsorted(rows.starts))

    def holding(self, token: int) -> Ragged:
        """Return the same rows, packed, in a dtype that can also hold ``token``."""
        rows, dtype = self.packed(), dtype_holding(self.data.dtype, token)
        if dtype == rows.data.dtype:
            return rows
        return Ragged(rows.data.astype(dtype), rows.lengths)

    def keep(self, mask: np.ndarray) -> Ragged:
        """Return the rows with only the tokens of ``flat()`` where ``mask`` is true."""
        kept = np.flatnonzero(mask)
        bounds = kept.searchsorted(offsets_of(self.lengths))
        return Ragged(self.flat().take(kept), bounds[1:] - bounds[:-1])

    def insert(self, positions: np.ndarray | int, token: int) -> Ragged:
        """Return the rows with ``token`` put at one position in each."""
        rows = self.holding(token)
        slots = rows.starts + positions + np.arange(len(rows))
        data = np.empty(len(rows.data) + len(rows), rows.data.dtype)
        is_new = np.zeros(len(data), bool)
        is_new[slots], data[slots] = True, token
        data[~is_new] = rows.data
        return Ragged(data, rows.lengths + 1)

    def shifted(self, token: int) -> Ragged:
        """Return each row moved one place to the right, beginning with ``token``."""
        longer = self.insert(0, token)
        return Ragged(longer.data, self.lengths, longer.starts)

    def join(self, other: Ragged) -> Ragged:
        """Return each row followed by the same row of ``other``."""
        order = np.arange(2 * len(self)).reshape(2, -1).T.ravel()
        both = Ragged.concatenate([self, other]).take(order)
        return Ragged(both.flat(), self.lengths + other.lengths)

    def ends_with(self, token: int) -> np.ndarray:
        if not len(self.data):
            return np.zeros(len(self), bool)
        last = self.data.take(self.starts + self.lengths - 1, mode="clip")
        return (last == token) & (self.lengths > 0)

    def pad(self, value: int, *, left: bool = False, width: int = 0) -> np.ndarray:
        """Return a new matrix, as wide as the longest row or ``width``."""
        lengths = self.lengths
        width = max(width, int(lengths.max(initial=0)))
        if not (len(self.data) and len(self) and width):
            return np.full((len(self), width), value, self.data.dtype)
        # Each row is read with its neighbours' tokens, which the padding then covers.
        data, gaps = self.data, width - lengths
        firsts = self.starts - gaps if left else self.starts
        is_inside = firsts.min() >= 0 and firsts.max() <= len(data) - width
        if not (is_inside and data.flags.c_contiguous):
            rows, margin = self.packed(), np.zeros(width, data.dtype)
            data = np.concatenate([margin, rows.data, margin])
            firsts = rows.starts + (lengths if left else width)
        matrix = slices(data, firsts, width)
        mask = slices(_padding_masks(width, left), lengths if left else gaps, width)
        np.putmask(matrix, mask, value)
        return matrix
