"""An epoch of a dataset of unknown size, which is batched as it is read."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import longest
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.corpus.batching import over_budget
from fairseq_ext.corpus.view import DatasetView, Ticket
from fairseq_ext.epochs.epoch import Dealing
from fairseq_ext.planning.plan import Order, Request
from fairseq_ext.planning.split_batches import without_empty
from fairseq_ext.samples.trees import digest, measure
from fairseq_ext.workers import Job, Workers, job_of, read

Batch = list[Ticket]


class StreamEpoch:
    """Hands out one rank's batches of a stream.

    Every rank reads and batches the whole stream, and makes only its own batches. The
    position is the number of rows handed out, which a resumed run reads and skips.

    Args:
        rows: The start and the stop of the rows to read.
        buffer: The number of rows held for shuffling.
        saved: What ``state`` returned in the middle of this epoch.

    Attributes:
        rows_done: The rows of all ranks in the steps that have been handed out.
    """

    def __init__(
        self,
        view: DatasetView,
        request: Request,
        dealing: Dealing,
        number: int,
        rows: tuple[int, int | None],
        buffer: int,
        saved: dict[str, Any] | None = None,
    ) -> None:
        self._view, self._request, self._dealing = view, request, dealing
        self.number, self._rows, self._buffer = number, rows, buffer
        self.rows_done: int = saved["rows"] if saved else 0
        self._saved_digest: str = saved["last_row"] if saved else ""
        self._last_row: Ticket | None = None

    def state(self) -> dict[str, Any]:
        last = (
            self._saved_digest if self._last_row is None else digest([self._last_row])
        )
        return {"rows": self.rows_done, "last_row": last}

    def batches(self, workers: Workers) -> Generator[Any, None, None]:
        ahead: deque[tuple[int, Ticket]] = deque()  # Workers read ahead of the caller.

        def jobs() -> Iterator[Job]:
            for step in self._steps(self._unseen(self._all_batches())):
                ahead.append((sum(map(len, step)), step[-1][-1]))
                yield self._job(step[self._dealing.rank])

        with contextlib.closing(workers.run(jobs())) as batches:
            for batch in batches:
                rows, self._last_row = ahead.popleft()
                self.rows_done += rows
                yield batch

    def _job(self, batch: Batch) -> Job:
        job = job_of(batch, self.number, self._request.seed)
        if self._request.max_tokens is None:
            return job
        return job._replace(tickets=None, samples=[sample for _, sample in batch])

    def _all_batches(self) -> Iterator[Batch]:
        request = self._request
        tickets: Iterator[Ticket] = itertools.islice(
            self._view.tickets(self.number), *self._rows
        )
        if request.order is not Order.GIVEN:
            tickets = _shuffled(
                tickets, self._buffer, key_of(request.seed, self.number)
            )
        if request.max_tokens is not None:
            yield from self._within_budget(tickets, request.max_tokens)
            return
        while batch := list(itertools.islice(tickets, request.max_rows)):
            if not (request.drop_last and request.has_room(len(batch), 0)):
                yield batch

    def _within_budget(self, tickets: Iterator[Ticket], budget: int) -> Iterator[Batch]:
        """Yield batches of finished samples, since only those have lengths."""
        request, width = self._request, 0
        batch: Batch = []
        for ticket in tickets:
            job = job_of([ticket], self.number, request.seed)
            samples = read(self._view, job).samples or ()
            length = int(longest(measure(samples))[0])
            length += -length % request.width_multiple
            if length > budget:
                raise over_budget(f"row {ticket[0]}", length, budget)
            if not request.has_room(len(batch), max(width, length)):
                yield batch
                batch, width = [], 0
            batch.append((ticket[0], samples[0]))
            width = max(width, length)
        if batch and not (request.drop_last and request.has_room(len(batch), width)):
            yield batch

    def _unseen(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Skip the rows that were handed out before a resume."""
        left = self.rows_done
        while left:
            batch = next(batches, [])
            if not batch or (
                left <= len(batch) and digest([batch[left - 1]]) != self._saved_digest
            ):
                raise ValueError(
                    f"the stream gives other rows for epoch {self.number} than it did "
                    "when the state was saved. A stream must replay the same rows each "
                    "time that it starts: seed it"
                )
            if left < len(batch):
                yield batch[left:]
            left = max(left - len(batch), 0)
        yield from batches

    def _steps(self, batches: Iterator[Batch]) -> Iterator[list[Batch]]:
        """Yield one batch for each rank at a time, splitting the last ones to fit."""
        ranks, drops = self._dealing.ranks, self._request.drop_last
        # A short last step takes rows from the step before, so that one is held back.
        needed = ranks if ranks == 1 or drops else 2 * ranks
        held: list[Batch] = []
        for batch in batches:
            held.append(batch)
            if len(held) == needed:
                yield held[:ranks]
                del held[:ranks]
        if held and not drops:
            rows, bounds = (
                list(itertools.chain(*held)),
                offsets_of(list(map(len, held))),
            )
            spans = without_empty(np.stack([bounds[:-1], bounds[1:]], 1), None, ranks)
            for step in spans.reshape(-1, ranks, 2).tolist():
                yield [rows[start:stop] for start, stop in step]


def _shuffled(tickets: Iterator[Ticket], size: int, key: int) -> Iterator[Ticket]:
    rng = np.random.default_rng(key)
    held = list(itertools.islice(tickets, size))
    for ticket in tickets:
        slot = rng.integers(len(held))
        yield held[slot]
        held[slot] = ticket
    yield from (held[slot] for slot in rng.permutation(len(held)))
