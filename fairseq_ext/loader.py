"""Batches outside ``fairseq-train``."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import blocks, longest
from fairseq_ext.core.ordering import Sorted
from fairseq_ext.core.permutation import permute
from fairseq_ext.core.rules import count, flag
from fairseq_ext.datasets.batching import by_length, cut, cut_by_corpus
from fairseq_ext.datasets.combine.collating import CollatingDataset
from fairseq_ext.datasets.foreign.adapter import as_view, inner_view
from fairseq_ext.datasets.streaming import Ticket, pull
from fairseq_ext.datasets.view import Collator, DatasetView
from fairseq_ext.samples.trees import map_leaves, measure
from fairseq_ext.workers import Job, Workers, job_of, jobs_of, read

_SHUFFLE_BUFFER = 1024


class Progress(NamedTuple):
    """Items handed over so far, and in all: None where that is unknown."""

    items_processed: int
    items_total: int | None


class BatchLoader:
    """Iterates over a dataset in batches. Each iteration is the next epoch.

    Args:
        batch_size: The most rows in a batch.
        max_tokens: fairseq's budget: rows times the longest row.
        collate_fn: By default, the dataset's own ``collater``.
        device: Where the tensors of a batch go; through pinned memory on CUDA.
        seed: Shuffles anew on each iteration; with ``max_tokens``, rows of like length
            share a batch. Without it rows come in order.
        drop_last: Leaves out a last batch that is not full.
        shuffle_buffer: The rows held to shuffle a stream of unknown size (1,024).
        num_workers: Processes that make batches. They change no row and no order.
        process_in_workers: If false, maps run in this process and workers only collate.
        start_method: ``"fork"``, ``"spawn"`` or ``"forkserver"``.

    Example:
        >>> [batch.tolist() for batch in BatchLoader(range(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        collate_fn: Collator | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        shuffle_buffer: int | None = None,
        num_workers: int = 0,
        process_in_workers: bool = True,
        start_method: str | None = None,
    ) -> None:
        sizes = {"batch_size": batch_size, "max_tokens": max_tokens}
        if batch_size is None and max_tokens is None:
            raise ValueError("a loader needs a batch_size, or max_tokens, or both")
        for name, value in {**sizes, "shuffle_buffer": shuffle_buffer}.items():
            if value is not None:
                count(value, name)
        if shuffle_buffer is not None and seed is None:
            warnings.warn(
                "without a seed, shuffle_buffer does not shuffle", stacklevel=2
            )
        # Ours is kept as it is, so that the loader sees a later length limit.
        convert = as_view if isinstance(dataset, DatasetView) else inner_view
        view = convert(dataset, seed=seed or 0)
        view.refuse_if_steered("BatchLoader")
        epoch = getattr(dataset, "epoch", 1)
        self._epoch = epoch if isinstance(epoch, int) and epoch > 0 else 1
        self._view = view if collate_fn is None else CollatingDataset(view, collate_fn)
        self.dataset, self.batch_size, self.max_tokens = dataset, batch_size, max_tokens
        self.device = None if device is None else torch.device(device)
        self.seed, self.drop_last = seed, flag(drop_last, "drop_last")
        self._buffer = shuffle_buffer or _SHUFFLE_BUFFER
        self.num_workers = count(num_workers, "num_workers", least=0)
        self._in_workers, self._start_method = process_in_workers, start_method
        self._start = 0
        self._stop: int | None = None

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch, counted from 1."""
        self._epoch = count(epoch, "epoch")

    def num_items(self) -> int | None:
        """Return the number of rows, or None if it is unknown."""
        try:
            rows = len(self._view)
        except TypeError:
            return None
        return (rows if self._stop is None else min(rows, self._stop)) - self._start

    def __len__(self) -> int:
        rows = self.num_items()
        traits = self._view.traits
        if (self.max_tokens is not None or traits.one_corpus) and not traits.unsized:
            return len(self._plan(self._epoch))
        if rows is None or self.batch_size is None or self.max_tokens is not None:
            raise TypeError("the number of batches in a stream is unknown")
        return (
            rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)
        )

    def slice(self, start: int, end: int) -> BatchLoader:
        """Return an independent loader of rows ``start`` to ``end``, shuffled apart."""
        rows = self.num_items()
        if not 0 <= start <= end or (rows is not None and start > rows):
            raise ValueError(f"rows {start} to {end} are no slice of {rows} rows")
        other = copy.copy(self)
        other._start, other._stop = self._start + start, self._start + end
        if self._stop is not None:
            other._stop = min(other._stop, self._stop)
        if self.seed is not None:
            other.seed = key_of(self.seed, start, end)
        return other

    def to_device(self, device: torch.device | str) -> BatchLoader:
        """Return an independent loader that goes on from here, on another device."""
        other = copy.copy(self)
        other.device = torch.device(device)
        return other

    def _is_short(self, rows: int, length: int) -> bool:
        """Say whether a batch has room for one more row."""
        return (self.batch_size is None or rows < self.batch_size) and (
            self.max_tokens is None or (rows + 1) * length <= self.max_tokens
        )

    def _plan(self, epoch: int) -> list[np.ndarray]:
        view, start, rows = self._view, self._start, self.num_items() or 0
        key = None if self.seed is None else key_of(self.seed, epoch)
        parts = (
            (block, view.lengths(block + start, epoch)) for block in blocks(0, rows)
        )
        if self.max_tokens is None:
            indices = (
                np.arange(rows) if key is None else permute(np.arange(rows), rows, key)
            )
            order = Sorted.of(indices, np.zeros(rows, np.int8))
        elif key is None:
            costs = [np.empty(0, np.int32), *(longest(found) for _, found in parts)]
            order = Sorted.of(np.arange(rows), np.concatenate(costs))
        else:
            order = by_length(parts, rows, key)
        order = order._replace(indices=order.indices + np.int64(start))
        limits = self.max_tokens, self.batch_size, 1, partial(view.locate, epoch=epoch)
        if view.traits.one_corpus:
            corpus_of = partial(view.corpus_of, epoch=epoch)
            indices, bounds, owners = cut_by_corpus(order, corpus_of, *limits)
        else:
            indices, bounds = order.indices, cut(order, *limits)
            owners = np.zeros(len(bounds) - 1, int)
        batches = [indices[a:b] for a, b in itertools.pairwise(bounds.tolist())]
        if self.drop_last:  # Each corpus that is batched alone has a last batch.
            for last in np.flatnonzero(np.diff(owners, append=-1))[::-1]:
                rest = batches[last]
                width = self.max_tokens and longest(view.lengths(rest, epoch)).max()
                if self._is_short(len(rest), int(width or 0)):
                    del batches[last]
        if key is not None and (self.max_tokens is not None or view.traits.one_corpus):
            return [
                batches[i] for i in permute(np.arange(len(batches)), len(batches), key)
            ]
        return batches

    def _stream_jobs(self, epoch: int, seed: int) -> Iterator[Job]:
        view = self._view
        tickets: Iterator[Ticket] = itertools.islice(
            pull(view, epoch), self._start, self._stop
        )
        if self.seed is not None:
            tickets = _shuffled(tickets, self._buffer, key_of(self.seed, epoch))
        if self.max_tokens is None:
            while batch := list(itertools.islice(tickets, self.batch_size)):
                if not (self.drop_last and self._is_short(len(batch), 0)):
                    yield job_of(batch, epoch, seed)
            return
        # A row's length is only known once it is made, so that happens here.
        made: list[Ticket] = []
        width = 0
        for ticket in tickets:
            samples = read(view, job_of([ticket], epoch, seed)).samples or ()
            lengths = longest(measure(samples))
            alone = Sorted.of(np.array(ticket[:1]), lengths)
            cut(alone, self.max_tokens, None, 1, "row {}".format)  # It may not fit.
            length = int(lengths[0])
            if not self._is_short(len(made), max(width, length)):
                yield _ready(made, epoch, seed)
                made, width = [], 0
            made.append((ticket[0], samples[0]))
            width = max(width, length)
        if made and not (self.drop_last and self._is_short(len(made), width)):
            yield _ready(made, epoch, seed)

    def __iter__(self) -> BatchIterator:
        view, epoch, seed = self._view, self._epoch, self.seed or 0
        self._epoch += 1
        view.enter_epoch(epoch)
        if not view.traits.unsized:
            batches = self._plan(epoch)
            if view.supports_prefetch and batches:
                view.prefetch_rows(np.concatenate(batches), epoch)
            jobs = jobs_of(view, batches, epoch, seed)
        else:
            jobs = self._stream_jobs(epoch, seed)
        if not self._in_workers:
            jobs = (read(view, job) for job in jobs)
        workers = Workers(
            view,
            self.num_workers,
            pin_memory=self.device is not None and self.device.type == "cuda",
            start_method=self._start_method,
        )
        return BatchIterator(workers, jobs, self.device, self.num_items())


def _ready(made: list[Ticket], epoch: int, seed: int) -> Job:
    samples = [sample for _, sample in made]
    return job_of(made, epoch, seed)._replace(tickets=None, samples=samples)


def _shuffled(tickets: Iterator[Ticket], size: int, key: int) -> Iterator[Ticket]:
    rng = np.random.default_rng(key)
    held = list(itertools.islice(tickets, size))
    for ticket in tickets:
        slot = rng.integers(len(held))
        yield held[slot]
        held[slot] = ticket
    yield from (held[slot] for slot in rng.permutation(len(held)))


class BatchIterator:
    """One epoch of a :class:`BatchLoader`. Dropping or closing it ends its workers."""

    def __init__(
        self,
        workers: Workers,
        jobs: Iterable[Job],
        device: torch.device | None,
        total: int | None,
    ) -> None:
        self._sizes: deque[int] = deque()
        self._batches: Generator[Any, None, None] = workers.run(
            _noted(jobs, self._sizes)
        )
        self._device, self._progress = device, Progress(0, total)

    def __iter__(self) -> BatchIterator:
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        done, total = self._progress
        self._progress = Progress(done + self._sizes.popleft(), total)
        return batch if self._device is None else map_leaves(self._moved, batch)

    def _moved(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(self._device, non_blocking=leaf.is_pinned())
        return leaf

    def progress(self) -> Progress:
        """Count the items handed over; those that workers have ready do not count."""
        return self._progress

    def close(self) -> None:
        self._batches.close()


def _noted(jobs: Iterable[Job], sizes: deque[int]) -> Iterator[Job]:
    for job in jobs:
        sizes.extend(map(len, job.batches))
        yield job
