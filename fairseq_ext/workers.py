"""Making planned batches, in this process or in torch's workers."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import signal
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from fairseq.utils import apply_to_sample
from torch.utils.data import DataLoader, Dataset, get_worker_info

from fairseq_ext.core.errors import explained
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.corpus.view import DatasetView, Ticket, positions_of
from fairseq_ext.samples.joint import Cuts, divided
from fairseq_ext.samples.padding import makes_joint_batches
from fairseq_ext.samples.portable import Parcel, Portable
from fairseq_ext.samples.rows import Samples
from fairseq_ext.samples.seeding import seeded

_JOB_TOKENS = 1 << 20
_JOB_BATCHES = 256
# A process closes its sockets a little before it is seen to have ended.
_DYING_SECONDS = 0.5


class Job(NamedTuple):
    """Batches whose rows are fetched in one call."""

    epoch: int
    seed: int
    batches: Sequence[np.ndarray]
    #: For a single batch of a stream, its tickets; or its samples, if already made.
    tickets: Sequence[Ticket] | None = None
    samples: Samples | None = None


def jobs_of(
    dataset: DatasetView, batches: Iterable[np.ndarray], epoch: int, seed: int
) -> Iterator[Job]:
    """Group batches into jobs.

    Reading from a corpus has a fixed cost, which a batch with a row or two from each
    of 100 corpora would pay 100 times. So, unless the dataset runs a user's code, a job
    has many batches.
    """
    batches, size = iter(batches), 1
    while group := list(itertools.islice(batches, size)):
        yield Job(epoch, seed, group)
        if not dataset.traits.fetches_one_batch:
            # A batch's tokens are estimated from a few rows of a few batches.
            rows = np.concatenate(group[:8])
            tokens = sum(int(c.sum()) for c in dataset.max_lengths(rows[:8]).values())
            per_batch = tokens * len(rows) / max(len(rows[:8]) * len(group[:8]), 1)
            # The first jobs are small, so that training starts at once.
            size = int(
                min(8 * size, _JOB_BATCHES, 1 + 2 * _JOB_TOKENS // (per_batch + 1))
            )


class _Joint:
    """A job's batches, of which each is made as it is handed out."""

    def __init__(self, batch: Any, sizes: list[int]) -> None:
        self._batch, self._sizes = batch, sizes

    def __iter__(self) -> Iterator[Any]:
        batches = divided(self._batch, Cuts([size for size in self._sizes if size]))
        return (next(batches) if size else {} for size in self._sizes)

    def pin_memory(self) -> list[Any]:
        """Called by torch's loader, where there is a GPU."""
        return [apply_to_sample(torch.Tensor.pin_memory, batch) for batch in self]


def make_batches(dataset: DatasetView, job: Job) -> list[Any]:
    """Fetch and collate a job's batches. An empty batch is ``{}``."""
    return list(_made(dataset, job))


def _made(dataset: DatasetView, job: Job) -> Iterable[Any]:
    rows = np.concatenate(job.batches)
    if not len(rows):
        return [{} for _ in job.batches]
    if not dataset.traits.runs_user_code:
        return _collated(dataset, job, rows, _samples(dataset, job, rows))
    # Users' code may draw from the global generators, as wav2vec's cropping does.
    with seeded(key_of(job.seed, job.epoch, rows[0], len(rows))):
        return _collated(dataset, job, rows, _samples(dataset, job, rows))


def read(dataset: DatasetView, job: Job) -> Job:
    """Return the job with its samples made, leaving only their collation."""
    rows = np.concatenate(job.batches)
    with seeded(key_of(job.seed, job.epoch, rows[0], len(rows))):
        return job._replace(tickets=None, samples=_samples(dataset, job, rows))


def _samples(dataset: DatasetView, job: Job, rows: np.ndarray) -> Samples:
    def fetch(part: slice) -> Samples:
        if job.tickets is None:
            return dataset.fetch(rows[part], job.epoch)
        return dataset.fetch_tickets(job.tickets[part], job.epoch)

    if job.samples is not None:
        return job.samples
    try:
        return fetch(slice(None))
    except Exception as error:
        where = f"while reading rows {rows[:20].tolist()}"
        for position, row in enumerate(rows.tolist()):
            try:
                fetch(slice(position, position + 1))
            except Exception:
                place = dataset.locate(row, job.epoch)
                where = f"while reading row {row}"
                where += "" if place == f"row {row}" else f" ({place})"
                break
        raise explained(error, where) from error


def _collated(
    dataset: DatasetView, job: Job, indices: np.ndarray, samples: Samples
) -> Iterable[Any]:
    sizes = [len(batch) for batch in job.batches]
    if len(sizes) > 1 and makes_joint_batches(dataset.collator, samples):
        cuts = Cuts([size for size in sizes if size])
        # On bad rows, go on to find the batch that has them.
        with contextlib.suppress(ValueError):
            return _Joint(dataset.batch(samples, indices, job.epoch, cuts=cuts), sizes)
    bounds = itertools.pairwise(offsets_of(sizes).tolist())
    batches = []
    for rows, (start, stop) in zip(job.batches, bounds, strict=True):
        try:
            batches.append(dataset.batch(samples[start:stop], rows, job.epoch))
        except Exception as error:
            where = f"while collating rows {rows[:20].tolist()}"
            raise explained(error, where) from error
    return batches


def job_of(tickets: Sequence[Ticket], epoch: int, seed: int) -> Job:
    return Job(epoch, seed, [positions_of(tickets)], tickets)


class _Runner(Dataset[Any]):
    def __init__(self, dataset: DatasetView) -> None:
        self._dataset = Portable(dataset)

    def __getitem__(self, job: Job) -> Any:
        dataset = self._dataset.value
        batches = _made(dataset, job)
        if not dataset.traits.fetches_one_batch and get_worker_info():
            return Parcel(batches, shared=True)
        return batches


class _Jobs:
    """A sampler whose contents are replaced for each epoch."""

    jobs: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.jobs)


def _unchanged(batches: Any) -> Any:
    return batches


def _spare_inherited_objects(worker: int) -> None:
    """Keep a forked worker's garbage collector away from the parent's objects.

    Visiting them would copy their memory pages, and freeing them would close files.
    """
    gc.freeze()


def _check_alive(workers: Sequence[BaseProcess]) -> None:
    """Raise if a signal has ended a worker, or does so within a moment."""
    by_sentinel = {worker.sentinel: worker for worker in workers}
    for sentinel in connection.wait(list(by_sentinel), _DYING_SECONDS):
        worker = by_sentinel[cast(int, sentinel)]
        worker.join()
        if (number := -(worker.exitcode or 0)) > 0:
            raise RuntimeError(
                f"a worker that loads data was killed by signal {number} "
                f"({signal.strsignal(number)}). Most often the machine or the job has "
                "run out of memory or of /dev/shm: give it more, or lower --num-workers"
            )


def _release(loaders: list[DataLoader[Any]], owner: int) -> None:
    if os.getpid() == owner:
        loaders.clear()


class Workers:
    """Runs jobs on a torch ``DataLoader``, and yields their batches in order.

    A job names its epoch, so with ``persistent`` the processes serve one epoch after
    another. They end when a run is abandoned, or this object is collected. With
    ``only_collate``, samples are made in this process and the workers only collate.
    """

    def __init__(
        self,
        dataset: DatasetView,
        count: int,
        *,
        persistent: bool = False,
        pin_memory: bool = False,
        buffer_size: int = 0,
        start_method: str | None = None,
        only_collate: bool = False,
    ) -> None:
        self._dataset, self._count, self._only_collate = dataset, count, only_collate
        self._persistent = persistent and count > 0 and not dataset.traits.holds_rows
        self._options: dict[str, Any] = {"pin_memory": pin_memory}
        if count:
            # `buffer_size` counts batches, so it matters only where a job has one.
            jobs = max(2, -(-buffer_size // count) * dataset.traits.fetches_one_batch)
            self._options.update(
                prefetch_factor=jobs, multiprocessing_context=start_method
            )
        self._idle: list[DataLoader[Any]] = []
        # The finalizer keeps the loader out of any cycle of garbage, in which its
        # queues would close before its workers were told to stop.
        weakref.finalize(self, _release, self._idle, os.getpid())

    def _new_loader(self) -> DataLoader[Any]:
        return DataLoader(
            _Runner(self._dataset),
            batch_size=None,
            sampler=_Jobs(),
            collate_fn=_unchanged,
            num_workers=self._count,
            worker_init_fn=_spare_inherited_objects,
            persistent_workers=self._persistent,
            # By default each epoch would draw from the generator that dropout uses.
            generator=torch.Generator(),
            **self._options,
        )

    def run(self, jobs: Iterable[Job]) -> Generator[Any, None, None]:
        if self._only_collate:
            jobs = (read(self._dataset, job) for job in jobs)
        loader = self._idle.pop() if self._idle else self._new_loader()
        sampler: Any = loader.sampler
        sampler.jobs = map(Parcel, jobs) if self._count else jobs
        results = iter(loader)
        try:
            for batches in results:
                yield from batches
            if self._persistent and not self._idle:
                self._idle.append(loader)
        except (OSError, EOFError, RuntimeError):
            # A worker's death may show only as a failure to fetch what it had sent.
            if self._count:
                _check_alive(results._workers)  # type: ignore[attr-defined]
            raise
        finally:
            sampler.jobs = ()
            if loader not in self._idle and self._count:
                # Garbage collection would end them too, but a traceback can delay that.
                results._shutdown_workers()  # type: ignore[attr-defined]
