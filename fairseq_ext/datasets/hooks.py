"""fairseq's dataset hooks, derived from three methods."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from fairseq.data import FairseqDataset

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import (
    BLOCK_ROWS,
    Lengths,
    blocks,
    in_fairseq_order,
    join_lengths,
    longest,
    too_long,
)
from fairseq_ext.core.ordering import CompactOrder
from fairseq_ext.datasets.batching import batch_bounds, check_budget
from fairseq_ext.samples.rows import Sample, Samples


class FairseqHooks(FairseqDataset):
    """Everything that fairseq asks about sizes and order, on whole arrays."""

    epoch = 1
    #: Whether rows of equal length are shuffled before they are cut into batches.
    shuffle = True

    def __len__(self) -> int:
        raise NotImplementedError

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        raise NotImplementedError

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        raise NotImplementedError

    def locate(self, index: int, epoch: int) -> str:
        """Say where a row comes from, for an error message."""
        return f"row {index}"

    def _checked(self, indices: Iterable[int]) -> np.ndarray:
        """Return indices as int64, with negative ones counted from the end."""
        rows = np.asarray(indices if hasattr(indices, "__len__") else list(indices))
        if not len(rows):
            return np.empty(0, np.int64)
        if rows.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, not {rows.dtype}")
        rows = rows.astype(np.int64, copy=False)
        size, low, high = self._index_limit(), rows.min(), rows.max()
        if high >= size or low < -size:
            raise IndexError(
                f"index {high if high >= size else low} is out of range for "
                f"{type(self).__name__} of {size:,} rows"
            )
        return np.where(rows < 0, rows + len(self), rows) if low < 0 else rows

    def _index_limit(self) -> int:
        return len(self)

    def __getitem__(self, index: int) -> Sample:
        return self.fetch(self._checked([operator.index(index)]), self.epoch)[0]

    def __getitems__(self, indices: Iterable[int]) -> Samples:
        rows = self._checked(indices)
        if type(self).__getitem__ is not FairseqHooks.__getitem__ or not len(rows):
            return [self[row] for row in rows.tolist()]
        return self.fetch(rows, self.epoch)

    def _lengths_of(self, indices: Iterable[int]) -> Lengths:
        rows = self._checked(indices)
        starts = range(0, max(len(rows), 1), BLOCK_ROWS)
        parts = [self.lengths(rows[s : s + BLOCK_ROWS], self.epoch) for s in starts]
        return in_fairseq_order(join_lengths(parts))

    @property
    def sizes(self) -> np.ndarray:
        """Lengths of shape (rows,) for one field, and (rows, fields) for more."""
        columns = list(self._lengths_of(np.arange(len(self))).values())
        sizes = columns[0] if len(columns) == 1 else np.stack(columns, axis=1)
        return sizes.astype(np.int64)

    def size(self, index: int) -> int | tuple[int, ...]:
        sizes = tuple(int(c[0]) for c in self._lengths_of([index]).values())
        return sizes[0] if len(sizes) == 1 else sizes

    def num_tokens(self, index: int) -> int:
        return int(self.num_tokens_vec([index])[0])

    def num_tokens_vec(self, indices: Iterable[int]) -> np.ndarray:
        return longest(self._lengths_of(indices)).astype(np.int64)

    def ordered_indices(self) -> np.ndarray:
        """Sort by length. Ties are shuffled by the epoch and NumPy's global seed."""
        key = None
        if self.shuffle:
            # fairseq gives its seed through this state. Not drawing from it makes
            # the call repeatable.
            state: Any = np.random.get_state()
            key = key_of(zlib.crc32(state[1].tobytes()), state[2], self.epoch)
        order = CompactOrder(len(self), key)
        for rows in blocks(0, len(self)):
            order.add(rows, self.lengths(rows, self.epoch))
        return order.finish().indices.astype(np.int64)

    def filter_indices_by_size(
        self, indices: Iterable[int], max_sizes: Any
    ) -> tuple[np.ndarray, list[int]]:
        rows = self._checked(indices)
        over = too_long(self._lengths_of(rows), max_sizes) if len(rows) else None
        return (rows, []) if over is None else (rows[~over], rows[over].tolist())

    def batch_by_size(
        self,
        indices: Iterable[int],
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        required_batch_size_multiple: int = 1,
    ) -> list[np.ndarray]:
        rows = self._checked(indices)
        if not len(rows):
            return []
        limits = (max_tokens, max_sentences, required_batch_size_multiple)
        if self.get_batch_shapes() is not None:
            return [np.asarray(b) for b in super().batch_by_size(rows, *limits) if b]
        costs = self.num_tokens_vec(rows)
        check_budget(costs, max_tokens, lambda at: self.locate(rows[at], self.epoch))
        bounds = batch_bounds(costs, *limits).tolist()
        return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]
