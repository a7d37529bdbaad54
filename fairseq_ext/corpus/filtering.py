"""Applying a filter to each corpus of a dataset.

A corpus of fixed rows is scanned once. A stream is filtered as it is read. A corpus
whose rows are new in each epoch keeps its size: later rows replace the dropped ones.
"""

import contextlib
import gc
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.cache.fingerprint import joint_key, scan_key
from fairseq_ext.cache.scans import cached_scan
from fairseq_ext.core.lengths import BLOCK_ROWS, Lengths, blocks, counted, join_lengths
from fairseq_ext.corpus.contract import Drop, LengthTest
from fairseq_ext.corpus.lineage import NO_ROWS
from fairseq_ext.corpus.measured import FETCHED_ROWS
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.sources.stream_window import StreamWindow
from fairseq_ext.corpus.streaming import Stream
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView, Ticket
from fairseq_ext.samples.columns import lent
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Sample, Samples
from fairseq_ext.samples.trees import measure

#: After dropping so many rows in succession, we give up on filling an epoch.
_MAX_DROPPED_IN_A_ROW = 1_000_000


class Criterion(NamedTuple):
    """A filter's test, on either the rows' lengths or the samples themselves."""

    reason: str
    #: Gives a mask of the rows to drop, or None if there are none.
    by_lengths: LengthTest | None = None
    #: Says whether to keep a sample. It is used if there is no ``by_lengths``.
    keeps: Callable[[Sample], Any] = bool

    def of_samples(self, samples: Samples) -> np.ndarray:
        """Return a mask of the samples to drop."""
        if self.by_lengths is None:
            with lent(samples) as copies:
                return np.array([not self.keeps(sample) for sample in copies], bool)
        marks = self.by_lengths(measure(samples))
        return np.zeros(len(samples), bool) if marks is None else marks

    def selected(self, corpus: Corpus) -> Corpus:
        """Filter a corpus of fixed rows. It is returned as it is if all pass."""
        # Each row is judged on its own. A `join` then takes only rows that passed, and
        # no more of them than the test of lengths allows.
        single, test = corpus.each_row_alone(), self.by_lengths

        def scan() -> dict[str, np.ndarray]:
            dropped = [NO_ROWS]
            for rows in blocks(0, len(corpus), BLOCK_ROWS if test else FETCHED_ROWS):
                if test:
                    marks = test(single.max_lengths(rows))
                else:
                    with _garbage_collector_paused():
                        marks = self.of_samples(single.fetch(rows, 1))
                if marks is not None:
                    dropped.append(rows[marks])
            return {"dropped": np.concatenate(dropped)}

        def key() -> str | None:
            if test or (code := scan_key(self.keeps)) is None:
                return None
            return joint_key("filter", code, single.samples_key())

        dropped = cached_scan(key, scan)["dropped"]
        if test:
            corpus = corpus.restricting_joins(None, test)
        return corpus.without(dropped, self.reason)


@contextlib.contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which a block of short-lived samples would wake."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def filtered(dataset: Corpus, criterion: Criterion, refill: bool = True) -> Corpus:
    """Drop rows from each corpus before any mixing, so that shares hold after it.

    Without ``refill``, corpora whose rows are new in each epoch are left alone.
    """
    changed = []

    @cache  # A corpus may be listed many times.
    def narrowed(corpus: Corpus) -> Corpus:
        if corpus.traits.unsized:
            kept = Corpus(_Passing(corpus, criterion))
        elif corpus.traits.rows_vary and refill:
            limited = corpus.restricting_joins(None, criterion.by_lengths)
            kept = Corpus(_Refilled(limited, criterion))
        elif corpus.traits.rows_vary:
            kept = corpus
        else:
            kept = criterion.selected(corpus)
        changed.append(kept is not corpus)
        return kept

    result = dataset.each_corpus(narrowed)
    return result if any(changed) else dataset


class _Passing(Stream):
    """The rows that pass, from a stream or from a dataset's successive epochs."""

    def __init__(self, source: DatasetView, criterion: Criterion) -> None:
        self.source, self._criterion = source, Portable(criterion)
        self._reason, self.shuffle = criterion.reason, source.shuffle
        self.own_traits = Stream.own_traits | Traits(source.traits.samples_vary)
        self.mixed, self.source_epoch = source.mixed, 1
        self.start_counting()

    def start_counting(self) -> None:
        #: If the source is a mix, the corpus of each row that passed.
        self.passed: list[int] = []
        #: If measuring would not give them, the lengths of each row that passed.
        self.passed_lengths: list[Lengths] = []
        #: The rows and the tokens that were dropped, by corpus.
        self._rows, self._tokens = Counter[int](), Counter[int]()

    def _batches(
        self, epoch: int
    ) -> Iterator[tuple[Samples, list[int], Lengths | None]]:
        """Yield the source's samples, a few at a time, with their corpora.

        Their lengths come too, if the source states others than measuring would give.
        """
        source = self.source
        if source.traits.unsized:
            self.start_counting()
            for ticket in source.tickets(epoch):
                yield source.fetch_tickets([ticket], epoch), [0], None
            return
        for self.source_epoch in itertools.count(1):
            for rows in blocks(0, len(source), FETCHED_ROWS):
                at = self.source_epoch
                stated = (
                    source.lengths(rows, at) if source.traits.omits_padding else None
                )
                yield (
                    source.fetch(rows, at),
                    source.corpus_of(rows, at).tolist(),
                    stated,
                )

    def tickets(self, epoch: int) -> Iterator[Ticket]:
        positions, in_a_row = itertools.count(), 0
        for samples, corpora, stated in self._batches(epoch):
            marks = self._criterion.value.of_samples(samples)
            for at, (sample, corpus, drop) in enumerate(
                zip(samples, corpora, marks, strict=True)
            ):
                lengths = stated and {f: c[at : at + 1] for f, c in stated.items()}
                in_a_row = in_a_row + 1 if drop else 0
                if not drop:
                    if self.mixed:
                        self.passed.append(corpus)
                    if lengths:
                        self.passed_lengths.append(lengths)
                    yield next(positions), sample
                    continue
                self._rows[corpus] += 1
                self._tokens[corpus] += int(counted(lengths or measure([sample]))[0])
                if in_a_row >= _MAX_DROPPED_IN_A_ROW and not self.source.traits.unsized:
                    raise ValueError(
                        f"{self._reason} dropped {in_a_row:,} rows in a row, so "
                        "the epoch cannot be filled"
                    )

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        reason, counts = self._reason, sorted(self._rows.items())
        own = [(n, Drop(reason, rows, self._tokens[n])) for n, rows in counts]
        return self.source.corpus_drops(self.source_epoch) + own

    def drops(self, epoch: int) -> list[Drop]:
        return [drop for _, drop in self.corpus_drops(epoch)]

    def filters_applied(self) -> frozenset[object]:
        return self.source.filters_applied() | {self}

    @property
    def collator(self) -> Collator | None:
        return self.source.collator


class _Refilled(StreamWindow):
    """A filtered corpus whose rows are new in each epoch, kept at its full size."""

    _stream: _Passing
    drops = _Passing.drops

    def __init__(self, source: DatasetView, criterion: Criterion) -> None:
        super().__init__(_Passing(source, criterion), len(source))
        self.own_traits = StreamWindow.own_traits | Traits(
            own_ids=source.traits.own_ids, omits_padding=source.traits.omits_padding
        )
        self.mixed, self.shuffle = source.mixed, source.shuffle

    def _begin_window(self) -> None:
        super()._begin_window()
        self._stream.start_counting()

    def _window_lengths(self) -> Lengths:
        stated = self._stream.passed_lengths
        return join_lengths(stated) if stated else super()._window_lengths()

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if not self.mixed:
            return super().corpus_of(indices, epoch)
        self.enter_epoch(epoch)
        return np.array([self._stream.passed[i] for i in indices.tolist()], np.int64)

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        self.enter_epoch(epoch)
        return self._stream.corpus_drops(epoch)

    @property
    def collator(self) -> Collator | None:
        return self._stream.collator
