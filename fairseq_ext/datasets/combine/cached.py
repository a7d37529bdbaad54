"""Computing each row once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.datasets.combine.row_store import RowStore
from fairseq_ext.datasets.facade import inner_view
from fairseq_ext.datasets.foreign.adapter import Adapter
from fairseq_ext.datasets.view import DatasetView, Ticket, positions_of
from fairseq_ext.datasets.wrapper import Wrapper
from fairseq_ext.samples.rows import Samples

_EAGER_ROWS = 256


class CachedDataset(Wrapper):
    """Keeps each row from the first time that any process computes it.

    The rows live in a temporary folder, which goes when the dataset does. Each read
    gives a fresh copy. A dataset that varies by epoch is refused: cache what lies
    below its noise.

    Args:
        eager: Computes every row now. A stream must then be finite, and gets a length.

    Example:
        >>> from fairseq_ext import StreamDataset
        >>> calls = []
        >>> rows = CachedDataset(StreamDataset([1, 2]).map(calls.append))
        >>> _ = list(rows), list(rows)
        >>> calls
        [1, 2]
    """

    columnar = False

    def __init__(self, dataset: Any, *, eager: bool = False) -> None:
        super().__init__(inner_view(dataset))
        if self.inner.varies_by_epoch:
            raise ValueError(
                f"{type(dataset).__name__} varies by epoch, and a cache would repeat "
                "its first epoch for ever. Cache the dataset below the noise or the mix"
            )
        self._rows_done = RowStore()
        # For a source of unknown size: its tickets so far, and the reader of the rest.
        self._tickets = RowStore() if not self.sized else None
        self._reader: Iterator[Ticket] | None = None
        self._pulled = 0
        self._size = len(self.inner) if self.sized else None
        if eager:
            tickets = self.pull(1)
            while batch := list(itertools.islice(tickets, _EAGER_ROWS)):
                self.finish(batch, 1)
            self.sized = True

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_reader": None}

    def __len__(self) -> int:
        return len(self.inner) if self._size is None else self._size

    def _index_limit(self) -> int:
        return len(self)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return self._rows_done.get(indices.tolist(), self._compute)

    def _compute(self, rows: list[int]) -> Samples:
        if self._tickets is None:
            return self.inner.fetch(np.array(rows, np.int64), 1)
        return self.inner.finish(self._tickets.get(rows, _not_pulled), 1)

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        return self.fetch(positions_of(tickets), epoch)

    def pull(self, epoch: int) -> Iterator[Ticket]:
        for position in itertools.count():
            if self._size is None and position == self._pulled:
                self._pull_one()
            if position == self._size:
                return
            yield position, None

    def _pull_one(self) -> None:
        reader = self._reader or itertools.islice(
            self.inner.pull(1), self._pulled, None
        )
        self._reader = None  # A reader that has raised would pass for a finished one.
        ticket = next(reader, None)
        if ticket is None or self._tickets is None:
            self._size = self._pulled
        else:
            self._tickets.get([self._pulled], lambda rows: [ticket])
            self._reader, self._pulled = reader, self._pulled + 1

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        if self._tickets is None and not _must_measure(self.inner):
            return self.inner.lengths(indices, 1)
        # Measuring through the cache, so that planning computes no row a second time.
        return DatasetView.lengths(self, indices, 1)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        return self.lengths(indices, 1)


def _must_measure(view: DatasetView) -> bool:
    return not view.columnar and not (
        isinstance(view, Adapter) and hasattr(view.dataset, "sizes")
    )


def _not_pulled(rows: list[int]) -> Samples:
    raise IndexError(f"row {rows[0]} of the stream has not been read yet")
