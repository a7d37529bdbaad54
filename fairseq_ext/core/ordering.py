"""The order in which rows are cut into batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import (
    Lengths,
    blocks,
    in_fairseq_order,
    longest,
)
from fairseq_ext.core.memory import require_memory
from fairseq_ext.core.permutation import permute
from fairseq_ext.core.ragged import offsets_of, ranges

MAX_ROWS = (1 << 31) - 1
_BYTES_A_ROW = 8  # At the peak of planning.
# Rows are sorted by "shape": the length of the longest field, followed by 7 bits for
# the difference between the lengths of the first two fields.
_DIFFERENCE_BITS = 7
# These three decide the order of ties, so saved positions depend on them.
_TILE, _BUNDLE, _BUNDLES_AT_ONCE = 4096, 16, 4096
# Markers in place of a shape: the row is too long for 16 bits, or was never added.
_LONG, _ABSENT = 0xFFFE, 0xFFFF
#: Shapes below this fit in 16 bits, beside the two markers.
_SHORT_SHAPES = 511 << _DIFFERENCE_BITS


class Sorted(NamedTuple):
    """Indices (int32), in runs of ``counts[r]`` rows of length ``lengths[r]``."""

    indices: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, indices: np.ndarray, lengths: np.ndarray) -> Sorted:
        """Return rows in the order given, sorted or not."""
        starts = _run_starts(lengths)
        return cls(indices, lengths[starts[:-1]], np.diff(starts))


def _shapes(lengths: Lengths) -> np.ndarray:
    length = longest(lengths)
    dtype = np.int32 if length.max(initial=0) < 1 << 23 else np.int64
    shapes = np.left_shift(length, _DIFFERENCE_BITS, dtype=dtype, casting="unsafe")
    if len(lengths) > 1:
        first, second, *_ = in_fairseq_order(lengths).values()
        difference = np.subtract(first, second, dtype=dtype, casting="unsafe")
        difference += 64
        np.minimum(np.maximum(difference, 0, out=difference), 127, out=difference)
        # For odd lengths the difference counts down: x ^ 127 is 127 - x.
        backwards = length & 1
        backwards *= 127
        difference ^= backwards
        shapes |= difference
    return shapes


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Return where each run of equal values starts, then the end."""
    changes = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=changes[1:-1])
    return changes.nonzero()[0]


class CompactOrder:
    """Sorts rows by their longest field, then by the difference between two fields.

    The difference runs up for one length and down for the next, so a batch that
    spans two lengths still holds rows of one shape. With a ``key``, ties are shuffled.

    It is a counting sort, in 6 bytes a row. Sorting 64-bit words is simpler, but its
    speed depends on the CPU: NumPy takes 15 ns a row with AVX2, and 70 with AMD's
    AVX-512. Only rows of over 510 tokens, which are few, are sorted by comparison.
    """

    def __init__(self, rows: int, key: int | None) -> None:
        if rows > MAX_ROWS:
            raise ValueError(
                f"an epoch of {rows:,} rows is more than fairseq's limit of "
                f"{MAX_ROWS:,}. Set epoch_size on the mix"
            )
        what = f"planning an epoch of {rows:,} rows"
        require_memory(_BYTES_A_ROW * rows, what, "Lower the ratios, or set epoch_size")
        self._key = key
        self._shapes = np.full(rows + -rows % _TILE, _ABSENT, np.uint16)
        self._counts = np.zeros(_ABSENT + 1, np.int64)
        self._long_rows = [np.empty(0, np.int64)]
        self._long_shapes = [np.empty(0, np.int64)]

    def add(self, indices: np.ndarray, lengths: Lengths) -> None:
        """Add some rows. Indices must ascend, within a call and from call to call."""
        if not len(indices):
            return
        shapes = _shapes(lengths)
        if shapes.max() >= _SHORT_SHAPES:
            is_long = shapes >= _SHORT_SHAPES
            self._long_rows.append(indices[is_long])
            self._long_shapes.append(shapes[is_long])
            shapes[is_long] = _LONG
        first, last = indices[0], indices[-1]
        is_range = last - first + 1 == len(indices)
        self._shapes[slice(first, last + 1) if is_range else indices] = shapes
        counts = np.bincount(shapes)
        self._counts[: len(counts)] += counts

    def _in_tie_order(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield all rows with their shapes, in the order that ties are to have."""
        if self._key is None:
            for rows in blocks(0, len(self._shapes)):
                yield rows, self._shapes.take(rows)
            return
        # One permutation of all rows would miss the CPU's cache on each. So rows are
        # shuffled within tiles, and then bundles of them are shuffled over the whole.
        within = permute(np.arange(_TILE), _TILE, key_of(self._key, "tile"))
        tiles = self._shapes.reshape(-1, _TILE)
        for start in range(0, len(tiles), 16):
            tiles[start : start + 16] = tiles[start : start + 16].take(within, axis=1)
        bundles = tiles.reshape(-1, _BUNDLE)
        places = within.astype(np.int32).reshape(-1, _BUNDLE)
        for numbers in blocks(0, len(bundles), _BUNDLES_AT_ONCE):
            numbers = permute(numbers, len(bundles), self._key)
            tile, bundle = np.divmod(numbers.astype(np.int32), len(places))
            rows = places.take(bundle, axis=0).T.copy()
            rows += tile * _TILE
            # Transposed, so that the rows of a bundle do not stay side by side.
            yield rows.ravel(), bundles.take(numbers, axis=0).T.ravel()

    def finish(self) -> Sorted:
        """Return the sorted rows. It can only be called once."""
        offsets = offsets_of(self._counts)
        cursors, indices = offsets[:-1].copy(), np.empty(len(self._shapes), np.int32)
        for rows, shapes in self._in_tie_order():
            order = shapes.argsort(kind="stable")
            shapes = shapes.take(order)
            starts = _run_starts(shapes)
            present, counts = shapes[starts[:-1]], starts[1:] - starts[:-1]
            indices[ranges(cursors[present], counts)] = rows.take(order)
            cursors[present] += counts
        long = indices[offsets[_LONG] : offsets[_ABSENT]]
        found = np.concatenate(self._long_rows).searchsorted(long)
        shapes = np.concatenate(self._long_shapes)[found]
        long[:] = long[shapes.argsort(kind="stable")]
        lengths, counts = np.unique(shapes >> _DIFFERENCE_BITS, return_counts=True)
        short = (
            self._counts[:_SHORT_SHAPES].reshape(-1, 1 << _DIFFERENCE_BITS).sum(axis=1)
        )
        return Sorted(
            indices[: offsets[_ABSENT]],
            np.concatenate([short.nonzero()[0], lengths]),
            np.concatenate([short[short > 0], counts]),
        )


def sorted_batch_bounds(
    lengths: np.ndarray,
    counts: np.ndarray,
    max_tokens: int | None,
    max_rows: int | None,
    multiple: int,
) -> np.ndarray:
    """Return the bounds of fairseq's batches over runs of rows in ascending length.

    Within a run all batches are alike, so this takes a step for each run where
    ``batch_by_size`` takes one for each row. Every row must fit in ``max_tokens``.
    """
    ends = np.cumsum(counts).tolist()
    caps = [
        min(max_rows or MAX_ROWS, max_tokens // n if max_tokens and n else MAX_ROWS)
        for n in lengths.tolist()
    ]

    def rounded(rows: int) -> int:
        return rows if rows < multiple else rows - rows % multiple

    bounds, start = [0], 0
    for run, end in enumerate(ends):
        while start < end:
            size = rounded(caps[run])
            if start + size <= end:
                bounds.extend(range(start + size, end + 1, size))
            else:
                last, size = run, end - start
                while (
                    last + 1 < len(ends) and size == ends[last] - start < caps[last + 1]
                ):
                    last += 1
                    size = min(ends[last] - start, caps[last])
                bounds.append(start + rounded(size))
            start = bounds[-1]
    return np.array(bounds)


def stock_order(
    lengths: Lengths, kind: str, random: np.random.RandomState | None
) -> np.ndarray:
    """Return the order that one of fairseq's datasets would give these rows.

    Args:
        kind: The ``stock_order`` in a collator's ``layout``. ``"fields"`` sorts by the
            first two fields, ``"first_field"`` by the first, ``"shuffled"`` by none.
        random: Shuffles the ties, if given.
    """
    columns = list(in_fairseq_order(lengths).values())
    rows = len(columns[0])
    order = np.arange(rows) if random is None else random.permutation(rows)
    if kind == "first_field":
        return np.lexsort([order, columns[0]])
    if kind == "shuffled":
        return order.argsort()
    for column in reversed(columns[:2]):
        # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
        keys = column.astype(np.uint16) if column.max(initial=0) < 1 << 16 else column
        order = order[keys[order].argsort(kind="stable")]
    return order
