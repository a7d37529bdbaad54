"""Batches outside ``fairseq-train``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.rules import count, flag
from fairseq_ext.corpus.foreign.adapter import as_corpus, as_view
from fairseq_ext.corpus.foreign.layouts import layout_of
from fairseq_ext.corpus.view import Collator, DatasetView
from fairseq_ext.datasets.collating import CollatingDataset
from fairseq_ext.epochs.epoch import Dealing
from fairseq_ext.epochs.loader_epochs import Iteration, LoaderEpochs, with_sizes
from fairseq_ext.planning.plan import Order, Request
from fairseq_ext.resume.saved import SavedPosition
from fairseq_ext.samples.trees import map_leaves
from fairseq_ext.workers import Workers

_SHUFFLE_BUFFER = 1024


class Progress(NamedTuple):
    """Items handed over so far, and in all: None where that is unknown."""

    items_processed: int
    items_total: int | None


class BatchLoader:
    """Iterates over a dataset in batches. Each iteration is the next epoch.

    Its batches are not those of ``fairseq-train``, even with the same recipe, seed and
    budget. To see what an update trained on, use ``fairseq-ext rows``.

    Args:
        batch_size: The most rows in a batch.
        max_tokens: fairseq's budget: rows times the longest row.
        collate_fn: By default, the dataset's own ``collater``.
        device: Where the tensors of a batch go; through pinned memory on CUDA.
        seed: Shuffles anew on each iteration; with ``max_tokens``, rows of like length
            share a batch. Without it rows come in order.
        drop_last: Leaves out a last batch that is not full, and on several ranks the
            last batches if there is not one for every rank.
        shuffle_buffer: The rows held to shuffle a stream of unknown size (1,024).
        num_workers: Processes that make batches. They change no row and no order.
        process_in_workers: If false, maps run in this process and workers only collate.
        start_method: ``"fork"``, ``"spawn"`` or ``"forkserver"``.
        rank: Which of the ``world_size`` processes this is. All get the same number of
            batches, none empty: the largest are split, and no row is repeated. Both
            must be given in a process group, and are 0 and 1 outside one.
        update_freq: The batches that a rank puts into one update, for a mix with
            ``schedule_by="updates"``.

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
        rank: int | None = None,
        world_size: int | None = None,
        update_freq: int = 1,
    ) -> None:
        sizes = {"batch_size": batch_size, "max_tokens": max_tokens}
        if batch_size is None and max_tokens is None:
            raise ValueError("a loader needs a batch_size, or max_tokens, or both")
        for name, value in {**sizes, "shuffle_buffer": shuffle_buffer}.items():
            if value is not None:
                count(value, name)
        if shuffle_buffer is not None and seed is None:
            raise ValueError(
                "without a seed nothing is shuffled. Give one, or remove shuffle_buffer"
            )
        self._knows_rank = world_size == 1 or None not in (rank, world_size)
        self._check_rank()
        self.rank = 0 if rank is None else count(rank, "rank", least=0)
        self.world_size = 1 if world_size is None else count(world_size, "world_size")
        if self.rank >= self.world_size:
            raise ValueError(
                f"rank must be below world_size {self.world_size}, not {rank}"
            )
        self.update_freq = count(update_freq, "update_freq")
        if max_tokens is None and any(getattr(dataset, "budgets", ())):
            raise ValueError(
                "some corpora have their own max_tokens, so the loader needs one too"
            )
        self.dataset, self.batch_size, self.max_tokens = dataset, batch_size, max_tokens
        self.device = None if device is None else torch.device(device)
        self.seed, self.drop_last = seed, flag(drop_last, "drop_last")
        self.num_workers = count(num_workers, "num_workers", least=0)
        self._in_workers, self._start_method = process_in_workers, start_method
        # Ours is kept as it is, so that the loader sees a later length limit.
        convert = as_view if isinstance(dataset, DatasetView) else as_corpus
        view = convert(dataset, seed=seed or 0)
        epoch = getattr(dataset, "epoch", 1)
        self._epochs = LoaderEpochs(
            view,
            view if collate_fn is None else CollatingDataset(view, collate_fn),
            Dealing(self.rank, self.world_size, (self.update_freq,), even=True),
            shuffle_buffer or _SHUFFLE_BUFFER,
            epoch if isinstance(epoch, int) and epoch > 0 else 1,
        )
        self._epochs.check(self._request)

    def _check_rank(self) -> None:
        is_group = dist.is_available() and dist.is_initialized()
        if is_group and dist.get_world_size() > 1 and not self._knows_rank:
            raise ValueError(
                f"this is one of {dist.get_world_size()} processes, which would all "
                "get the same batches. Give the loader rank=dist.get_rank() and "
                "world_size=dist.get_world_size(), or world_size=1 to read every batch"
            )

    @property
    def _request(self) -> Request:
        view = self._epochs.view
        layout = layout_of(view.collator) if view.collator else {}
        request = Request(
            width_multiple=layout.get("pad_to_multiple") or 1,
            seed=self.seed or 0,
            order=Order.GIVEN if self.seed is None else Order.SHUFFLED,
            one_corpus=view.traits.one_corpus,
            drop_last=self.drop_last,
        )
        return with_sizes(request, self.batch_size, self.max_tokens)

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration begins or resumes, counted from 1."""
        return self._epochs.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch. A loaded position within it is kept."""
        self._epochs.set_epoch(count(epoch, "epoch"))

    def num_items(self) -> int | None:
        """Return the number of rows, or None if it is unknown."""
        return self._epochs.num_rows()

    def __len__(self) -> int:
        """Return the number of batches that a rank gets in a whole epoch."""
        return self._epochs.num_steps(self._request)

    def slice(self, start: int, end: int) -> BatchLoader:
        """Return an independent loader of rows ``start`` to ``end``, shuffled apart."""
        rows = self.num_items()
        if not 0 <= start <= end or (rows is not None and start > rows):
            raise ValueError(f"rows {start} to {end} are no slice of {rows} rows")
        other = copy.copy(self)
        other._epochs = self._epochs.sliced(start, end)
        if self.seed is not None:
            other.seed = key_of(self.seed, start, end)
        return other

    def to_device(self, device: torch.device | str) -> BatchLoader:
        """Return an independent loader that goes on from here, on another device."""
        other = copy.copy(self)
        other.device, other._epochs = torch.device(device), self._epochs.copy()
        return other

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch, which is the same on all ranks."""
        self._check_files()  # Before a good checkpoint is written over.
        return dict(self._epochs.state(self._request))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, restart_epoch: bool = False
    ) -> None:
        """Make the next iteration go on from a saved position, on any ``world_size``.

        A mix with ``schedule_by="updates"`` also goes on with batches of another size.

        Args:
            restart_epoch: Accepts any change, as ``--restart-epoch`` does: an epoch
                that was under way then begins again. Schedules and passes go on.

        Raises:
            ValueError: If the data or the settings are not those of the saved loader.
        """
        saved = cast(SavedPosition, state_dict)
        self._epochs.load(self._request, saved, restarts=restart_epoch)

    def __iter__(self) -> BatchIterator:
        self._check_rank()  # The loader may have been made before the process group.
        self._check_files()
        current = self._epochs.start(self._request)
        workers = Workers(
            current.view,
            self.num_workers,
            persistent=self._epochs.view.traits.steered,
            pin_memory=self.device is not None and self.device.type == "cuda",
            start_method=self._start_method,
            only_collate=not self._in_workers,
        )
        total = None if self._epochs.view.traits.steered else self.num_items()
        batches = _checked_at_end(current.batches(workers), self._check_files)
        return BatchIterator(current, batches, self.device, total)

    def _check_files(self) -> None:
        self._epochs.view.check_files(
            self._start_method if self.num_workers else "fork"
        )


def _checked_at_end(
    batches: Generator[Any, None, None], check: Callable[[], None]
) -> Generator[Any, None, None]:
    yield from batches
    check()


class BatchIterator:
    """One epoch of a :class:`BatchLoader`. Dropping or closing it ends its workers."""

    def __init__(
        self,
        current: Iteration,
        batches: Generator[Any, None, None],
        device: torch.device | None,
        total: int | None,
    ) -> None:
        self._iteration, self._device, self._total = current, device, total
        self._batches = batches

    def __iter__(self) -> BatchIterator:
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        return batch if self._device is None else map_leaves(self._moved, batch)

    def _moved(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(self._device, non_blocking=leaf.is_pinned())
        return leaf

    def progress(self) -> Progress:
        """Count the items handed over to all ranks; not those that workers hold."""
        return Progress(self._iteration.rows_done, self._total)

    def close(self) -> None:
        self._batches.close()
