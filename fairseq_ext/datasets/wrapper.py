"""Bases for datasets that stand on one other dataset."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.datasets.view import Collator, DatasetView, Ticket
from fairseq_ext.samples.rows import Samples, with_ids


class Reindexed(DatasetView):
    """Rows of ``inner``, chosen by ``rows``. A subclass adds ``__len__``."""

    def __init__(self, inner: DatasetView) -> None:
        self.inner = inner

    def rows(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        raise NotImplementedError

    @property
    def children(self) -> Sequence[DatasetView]:
        return (self.inner,)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        samples = self.inner.fetch(self.rows(indices, epoch), epoch)
        return with_ids(samples, indices) if self.numbered else samples

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return self.inner.lengths(self.rows(indices, epoch), epoch)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        return self.inner.max_lengths(self.rows(indices, 1))

    def prefetch_rows(self, indices: np.ndarray, epoch: int) -> None:
        self.inner.prefetch_rows(self.rows(indices, epoch), epoch)

    def _row(self, index: int, epoch: int) -> int:
        return int(self.rows(np.array([index]), epoch)[0])

    def locate(self, index: int, epoch: int) -> str:
        return self.inner.locate(self._row(index, epoch), epoch)

    def attr(self, attr: str, index: int) -> Any:
        return self.inner_attr(attr, index, self.epoch)

    def inner_attr(self, attr: str, index: int, epoch: int) -> Any:
        return self.inner.inner_attr(attr, self._row(index, epoch), epoch)

    def get_batch_shapes(self) -> Any:
        return self.inner.get_batch_shapes()

    @property
    def collator(self) -> Collator | None:
        return self.inner.collator


class Wrapper(Reindexed):
    """The rows of ``inner`` at the same indices. By itself it changes nothing."""

    def rows(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return indices

    def __len__(self) -> int:
        return len(self.inner)

    def _index_limit(self) -> int:
        return self.inner._index_limit()

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return self.inner.fetch(indices, epoch)

    def pull(self, epoch: int) -> Iterator[Ticket]:
        return super().pull(epoch) if self.sized else self.inner.pull(epoch)

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        if self.sized:
            return super().finish(tickets, epoch)
        return self.inner.finish(tickets, epoch)

    def unfiltered(self) -> tuple[DatasetView, np.ndarray | None]:
        if type(self).fetch is Wrapper.fetch:
            whole, kept = self.inner.unfiltered()
            if kept is not None:
                return whole, kept
        return self, None

    @property
    def corpora(self) -> dict[str, DatasetView]:
        corpora = self.inner.corpora
        return {"data": self} if corpora.get("data") is self.inner else corpora

    def runs(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        return self.inner.runs(epoch)

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray | None:
        return self.inner.corpus_of(indices, epoch)

    @property
    def stages(self) -> list[int]:
        return self.inner.stages

    @property
    def mixing(self) -> str:
        return self.inner.mixing


class RowWise(Wrapper):
    """A wrapper that treats each row by itself, so it can move below a mix."""

    #: Whether it adds noise, which each corpus must then have of its own.
    is_noisy = False

    def _over(self, inner: DatasetView, number: int) -> DatasetView:
        """Return the same wrapper on the ``number``-th corpus of ``inner``."""
        raise NotImplementedError

    def push(self, wrap: Callable[[DatasetView], DatasetView]) -> DatasetView:
        numbers = itertools.count()
        moved: dict[DatasetView, DatasetView] = {self.inner: self}

        def rewrap(corpus: DatasetView) -> DatasetView:
            # A corpus listed many times stays one object, which is scanned once.
            if corpus not in moved or (self.is_noisy and corpus is not self.inner):
                moved[corpus] = self._over(corpus, next(numbers))
            return wrap(moved[corpus])

        return self.inner.push(rewrap)

    def unfiltered(self) -> tuple[DatasetView, np.ndarray | None]:
        whole, kept = self.inner.unfiltered()
        return (self, None) if kept is None else (self._over(whole, 0), kept)
