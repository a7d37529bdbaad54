"""Computing each row once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.rules import flag
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.corpus.measured import FETCHED_ROWS
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.streaming import Stream
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView, Ticket, positions_of
from fairseq_ext.datasets.row_store import RowStore
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Samples


class _Cached(SameRows):
    """A corpus of known size, read through a ``RowStore``."""

    own_traits = Traits(runs_user_code=True)
    max_lengths = DatasetView.max_lengths

    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus)
        self._rows = RowStore()
        has_sizes = hasattr(getattr(corpus.source, "dataset", None), "sizes")
        is_plain = not (corpus.rows or corpus.steps)
        self._are_stated = (has_sizes and is_plain) or not corpus.traits.runs_user_code

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        return self._rows.get(
            indices.tolist(), lambda r: self.inner.fetch(np.array(r), 1)
        )

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        if self._are_stated:
            return self.inner.lengths(indices, 1)
        # Measure through the cache, so that no row is computed twice.
        return DatasetView.lengths(self, indices, 1)


class _CachedStream(Stream):
    """A stream whose tickets and samples are stored as they are first read."""

    def __init__(self, source: DatasetView) -> None:
        self._source, self._tickets, self._rows = source, RowStore(), RowStore()
        self._reader: Iterator[Ticket] | None = None
        self._pulled, self._has_ended, self.shuffle = 0, False, source.shuffle

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def __len__(self) -> int:
        return self._pulled if self._has_ended else len(self._source)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        def compute(rows: list[int]) -> Samples:
            return self._source.fetch_tickets(self._tickets.get(rows, _not_pulled), 1)

        return self._rows.get(indices.tolist(), compute)

    def fetch_tickets(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        return self.fetch(positions_of(tickets), epoch)

    def tickets(self, epoch: int) -> Iterator[Ticket]:
        for position in itertools.count():
            if position == self._pulled and not self._pull_one():
                return
            yield position, None

    def _pull_one(self) -> bool:
        if not self._has_ended:
            reader = self._reader or itertools.islice(
                self._source.tickets(1), self._pulled, None
            )
            # A generator that has raised looks finished, so keep it only on success.
            self._reader = None
            ticket = next(reader, None)
            self._has_ended = ticket is None
            if ticket is not None:
                self._tickets.get([self._pulled], lambda rows: [ticket])
                self._reader, self._pulled = reader, self._pulled + 1
        return not self._has_ended

    @property
    def collator(self) -> Collator | None:
        return self._source.collator


def _not_pulled(rows: list[int]) -> Samples:
    raise IndexError(f"row {rows[0]} of the stream has not been read yet")


class CachedDataset(Composed):
    """Keeps each row from the first time that any process computes it.

    The rows live in a temporary folder, which is deleted with the dataset. Each read
    gives a fresh copy. A dataset that varies by epoch is refused: cache it before
    any noise is added.

    Args:
        eager: Computes every row now. A stream must then be finite, and gets a length.

    Example:
        >>> calls = []
        >>> rows = CachedDataset(CachedDataset([1, 2]).map(calls.append))
        >>> _ = list(rows), list(rows)
        >>> calls
        [1, 2]
    """

    def __init__(self, dataset: Any, *, eager: bool = False) -> None:
        view = as_corpus(dataset)
        if view.varies_by_epoch:
            raise ValueError(
                f"{type(dataset).__name__} varies by epoch, and a cache would repeat "
                "its first epoch for ever. Cache the dataset below the noise or the mix"
            )
        cached = _CachedStream(view) if view.traits.unsized else _Cached(view)
        if flag(eager, "eager"):
            tickets = cached.tickets(1)
            while batch := list(itertools.islice(tickets, FETCHED_ROWS)):
                cached.fetch_tickets(batch, 1)
            cached.traits = cached.traits._replace(unsized=False)
        super().__init__(Corpus(cached))
