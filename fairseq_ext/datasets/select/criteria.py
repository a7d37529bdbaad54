"""Dropping rows from one corpus, be it fixed, new in each epoch, or a stream."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import BLOCK_ROWS, Lengths, blocks, counted, too_long
from fairseq_ext.datasets.select.selection import select
from fairseq_ext.datasets.sources.stream import StreamDataset
from fairseq_ext.datasets.view import Collator, DatasetView, Drop
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Sample, Samples
from fairseq_ext.samples.trees import measure, private_copy

LENGTH_LIMIT = "length limit"
_FETCHED_ROWS = 256
_BARREN_ROWS = 1_000_000


@dataclass(frozen=True)
class Criterion:
    """Marks the rows to drop, from their lengths or else from the samples."""

    reason: str
    by_lengths: Callable[[Lengths], np.ndarray | None] | None = None
    keeps: Callable[[Sample], Any] | None = None

    def of_samples(self, samples: Samples) -> np.ndarray:
        if self.keeps is not None:
            return np.array([not self.keeps(private_copy(s)) for s in samples], bool)
        marks = self.by_lengths(measure(samples)) if self.by_lengths else None
        return np.zeros(len(samples), bool) if marks is None else marks

    def of_rows(self, corpus: DatasetView, rows: np.ndarray) -> np.ndarray | None:
        if self.by_lengths is not None:
            return self.by_lengths(corpus.max_lengths(rows))
        return self.of_samples(corpus.fetch(rows, 1))


def filtered(
    dataset: DatasetView, criterion: Criterion, *, refill: bool = True
) -> DatasetView:
    """Drop rows from each corpus before any mixing, so that shares hold after it.

    Without ``refill``, corpora whose rows are new in each epoch are left alone.
    """
    done: dict[DatasetView, DatasetView] = {}

    def wrap(corpus: DatasetView) -> DatasetView:
        if corpus in done:  # A corpus may be listed many times.
            return done[corpus]
        if not corpus.sized:
            done[corpus] = _FilteredStream(corpus, criterion)
        elif corpus.rows_vary:
            done[corpus] = _FilteredStream(corpus, criterion) if refill else corpus
        else:
            step = BLOCK_ROWS if criterion.keeps is None else _FETCHED_ROWS
            done[corpus] = select(corpus, criterion.of_rows, criterion.reason, step)
        return done[corpus]

    result = dataset.push(wrap)
    return dataset if all(old is new for old, new in done.items()) else result


def within(dataset: DatasetView, max_positions: Any, max_tokens: Any) -> DatasetView:
    """Return the mix made again from the rows that fairseq's limits allow."""
    criterion = Criterion(
        LENGTH_LIMIT, lambda lengths: too_long(lengths, max_positions, max_tokens)
    )
    return filtered(dataset, criterion, refill=dataset.mixing == "weights")


class _FilteredStream(StreamDataset):
    """The rows that pass. If epochs have a size, later rows fill the gaps."""

    def __init__(self, source: DatasetView, criterion: Criterion) -> None:
        self._from, self._criterion = source, Portable(criterion)
        self._epoch_pulled = 1
        self._dropped = [0, 0]
        super().__init__(
            self._passing, epoch_size=len(source) if source.sized else None
        )
        self.varies_by_epoch = source.varies_by_epoch
        self.shuffle = source.shuffle

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _source=Portable(self._passing))

    def _batches(self) -> Iterator[Samples]:
        source = self._from
        if not source.sized:
            epoch = self._epoch_pulled
            return (source.finish([ticket], epoch) for ticket in source.pull(epoch))
        return (
            source.fetch(rows, epoch)
            for epoch in itertools.count(1)
            for rows in blocks(0, len(source), _FETCHED_ROWS)
        )

    def _passing(self) -> Iterator[Sample]:
        criterion, barren = self._criterion.value, 0
        for samples in self._batches():
            for sample, drop in zip(
                samples, criterion.of_samples(samples), strict=True
            ):
                barren = barren + 1 if drop else 0
                if not drop:
                    yield sample
                    continue
                self._dropped[0] += 1
                self._dropped[1] += int(counted(measure([sample]))[0])
                if self.sized and barren >= _BARREN_ROWS:
                    raise ValueError(
                        f"{criterion.reason} dropped {barren:,} rows in a row, so the "
                        "epoch cannot be filled"
                    )

    def _begin_window(self) -> None:
        self._dropped = [0, 0]

    def pull(self, epoch: int) -> Iterator[tuple[int, Any]]:
        self._epoch_pulled = epoch
        return super().pull(epoch)

    def drops(self, epoch: int) -> list[Drop]:
        self.enter_epoch(epoch)
        earlier: Sequence[Drop] = ()
        if self.sized and isinstance(self._from, _FilteredStream):
            earlier = self._from.drops(self._from._window_epoch)
        rows, tokens = self._dropped
        own = [Drop(self._criterion.value.reason, rows, tokens)] if rows else []
        return [*earlier, *own]

    @property
    def collator(self) -> Collator | None:
        return self._from.collator
