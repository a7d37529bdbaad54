"""The base class of every dataset here: fairseq's hooks, on whole arrays."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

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
from fairseq_ext.core.ordering import Sorted
from fairseq_ext.corpus.batching import BatchLimits, by_length, cut_batches
from fairseq_ext.corpus.contract import Drop, Source
from fairseq_ext.corpus.epoch_channel import EpochChannel
from fairseq_ext.corpus.foreign.layouts import CorpusCollators
from fairseq_ext.corpus.measured import FETCHED_ROWS
from fairseq_ext.corpus.nesting import check_holders
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.samples.labelling import Labelled, are_ids, corpora_in_batch, ids_in
from fairseq_ext.samples.padding import Collator, pad_collate
from fairseq_ext.samples.rows import Rows, Sample, Samples

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Collator", "DatasetView", "Drop"]

#: A row's position in a stream, and what its sample is made from: often the raw sample.
Ticket = tuple[int, Any]


def positions_of(tickets: Sequence[Ticket]) -> np.ndarray:
    return np.fromiter((ticket[0] for ticket in tickets), np.int64, len(tickets))


class DatasetView(Source["DatasetView"]):
    """A ``FairseqDataset`` made from ``__len__``, ``fetch`` and ``lengths``.

    The epoch is an argument of both methods, so a dataset needs no state and works
    alike in every worker. Both are tried on a few rows without an epoch. If either
    needs one, the dataset is taken to vary by epoch. ``varies_by_epoch`` overrules.

    Example:
        >>> class Ramps(DatasetView):
        ...     def __len__(self):
        ...         return 3
        ...     def fetch(self, indices, epoch):
        ...         return [torch.arange(i + 1) for i in indices]
        >>> Ramps().num_tokens(2)
        3
    """

    epoch = 1
    _epoch_channel: EpochChannel
    #: Whether ``batch_by_size`` was called, which means fairseq's own iterator.
    _is_batched_by_fairseq = False
    #: Whether ``corpus`` is added even to a batch that lacks fairseq's layout.
    _labels_any_batch = False
    #: The last epoch in which ``check_holders`` ran.
    _checked_epoch: int | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        dataset = super().__new__(cls)  # Users' subclasses need not call __init__.
        dataset._epoch_channel = EpochChannel()
        return dataset

    def __copy__(self) -> Self:
        other = DatasetView.__new__(type(self))
        other.__dict__.update(vars(self), _epoch_channel=EpochChannel())
        return other

    def forget_derived(self) -> None:
        """Drop the cached properties, as the rows that they describe are replaced."""
        for name in set(vars(self)) - {"shuffle"}:
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    def fresh_copy(self) -> Self:
        other = self.__copy__()
        other.forget_derived()
        return other

    # These three return subclasses, so their imports cannot be at the top of the file.

    def map(self, fn: Any, *args: Any, **options: Any) -> DatasetView:
        """Return ``MappedDataset(self, fn, ...)``."""
        from fairseq_ext.datasets.mapped import MappedDataset

        return MappedDataset(self, fn, *args, **options)

    def filter(
        self, predicate: Callable[[Sample], Any] | None = None, **options: Any
    ) -> DatasetView:
        """Return ``FilteredDataset(self, predicate, ...)``."""
        from fairseq_ext.datasets.filtered import FilteredDataset

        return FilteredDataset(self, predicate, **options)

    def collate(
        self, collate_fn: Collator | None = None, **options: Any
    ) -> DatasetView:
        """Return ``CollatingDataset(self, collate_fn, ...)``."""
        from fairseq_ext.datasets.collating import CollatingDataset

        return CollatingDataset(self, collate_fn, **options)

    @property
    def corpora(self) -> dict[str, DatasetView]:
        """The corpora that it mixes, by name; nested names are ``german/news``."""
        return self.mixed or {"data": self}

    @property
    def corpus_names(self) -> list[str]:
        return list(self.corpora)

    @property
    def stages(self) -> list[int]:
        """1, and the epochs at which a mix's weights change."""
        trees = (part.quota_tree for part in self.descendants())
        return sorted({1}.union(*(tree.stages for tree in trees if tree)))

    @cached_property
    def shuffle(self) -> bool:
        """Whether rows of equal length are shuffled before they are batched."""
        return not self.children or any(child.shuffle for child in self.children)

    @cached_property
    def supports_prefetch(self) -> bool:
        return any(child.supports_prefetch for child in self.children)

    @cached_property
    def supports_fetch_outside_dataloader(self) -> bool:
        return all(c.supports_fetch_outside_dataloader for c in self.children)

    @property
    def can_reuse_epoch_itr_across_epochs(self) -> bool:
        # A reused iterator keeps the first epoch's batches, and what it prefetched.
        return not (self.traits.holds_rows or self.varies_by_epoch or self.shuffle)

    def refuse_if_steered(self, reader: str) -> None:
        if self.traits.steered:
            raise ValueError(
                f"{reader} does not count updates, so it cannot follow a mix that has "
                "adapt or schedule_by='updates'. Make that mix the outermost dataset "
                "of a task that was given to register_recipe_task"
            )

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, here and in the running workers of a torch DataLoader."""
        self.epoch = int(epoch)
        self.enter_epoch(self.epoch)
        # fairseq validates in epoch 1, possibly on the dataset that training's workers
        # are in the middle of. They must keep their epoch.
        if not (self._is_batched_by_fairseq and self.epoch == 1):
            self._epoch_channel.send(self.epoch)

    def _follow_main_process(self) -> None:
        """In a worker, repeat the main process's latest call of ``set_epoch``."""
        epoch = self._epoch_channel.receive()
        if epoch is not None and epoch != self.epoch:
            self.set_epoch(epoch)

    def tickets(self, epoch: int) -> Iterator[Ticket]:
        """Read the source in order, in the main process, and yield a ticket a row."""
        positions = itertools.count() if self.traits.unsized else range(len(self))
        return ((position, None) for position in positions)

    def fetch_tickets(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        """Turn tickets into samples, with all maps applied. Any worker can do so."""
        return self.fetch(positions_of(tickets), epoch)

    def attr(self, attr: str, index: int) -> Any:
        return getattr(getattr(self, "dataset", self), attr, None)

    def prefetch(self, indices: Iterable[int]) -> None:
        if self.children:
            self.prefetch_rows(self._checked(indices), self.epoch)

    def prefetch_rows(self, indices: np.ndarray, epoch: int) -> None:
        """Prefetch each source in one call: a second call would replace the first."""
        wanted: dict[int, list[tuple[DatasetView, np.ndarray]]] = {}
        waiting = [(self, indices)] if self.supports_prefetch else []
        for view, rows in waiting:
            if not view.children:
                storage = id(getattr(view, "dataset", view))
                wanted.setdefault(storage, []).append((view, rows))
            for number, part in view.needs(rows, epoch):
                if len(part) and view.children[number].supports_prefetch:
                    waiting.append((view.children[number], part))
        for pairs in wanted.values():
            for source in dict(pairs):
                source.prefetch(np.concatenate([rows for _, rows in pairs]))

    def _checked(self, indices: Iterable[int]) -> np.ndarray:
        """Return indices as int64, with negative ones counted from the end."""
        rows = np.asarray(indices if hasattr(indices, "__len__") else list(indices))
        if not len(rows):
            return np.empty(0, np.int64)
        if rows.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, not {rows.dtype}")
        rows = rows.astype(np.int64, copy=False)
        low, high = rows.min(), rows.max()
        self._check_range(low, high)
        return np.where(rows < 0, rows + len(self), rows) if low < 0 else rows

    def _check_range(self, low: int, high: int) -> None:
        if not self.traits.unsized and not -(size := len(self)) <= low <= high < size:
            raise IndexError(
                f"index {high if high >= size else low} is out of range for "
                f"{type(self).__name__} of {size:,} rows"
            )

    def _read(self, rows: np.ndarray, *, labelled: bool) -> Samples:
        """Fetch for fairseq's or torch's hooks, which do not pass the epoch."""
        if self.traits.samples_vary and self._checked_epoch != self.epoch:
            check_holders(self, lengths_vary=self.traits.lengths_vary)
            self._checked_epoch = self.epoch
        samples = self.fetch(rows, self.epoch)
        if not self.mixed:
            return samples
        # `collater` gets no indices. It finds a sample's corpus from its id or, if
        # the id is not the index, from a label put on it here.
        ids = None if labelled or self.traits.own_ids else ids_in(samples)
        if ids is rows or (ids is not None and np.array_equal(ids, rows)):
            return samples
        return Labelled.each(samples, self.corpus_of(rows, self.epoch))

    def __getitem__(self, index: int) -> Sample:
        self._follow_main_process()
        row = operator.index(index)
        self._check_range(row, row)
        rows = np.array([row + len(self) if row < 0 else row], np.int64)
        return self._read(rows, labelled=True)[0]

    def __getitems__(self, indices: Iterable[int]) -> Samples:
        self._follow_main_process()
        rows = self._checked(indices)
        if type(self).__getitem__ is not DatasetView.__getitem__ or not len(rows):
            return [self[row] for row in rows.tolist()]
        samples = self._read(rows, labelled=False)
        if isinstance(samples, Rows) and (samples.bare or not self._collates_itself()):
            # torch's collation needs a list, and a user's collater may edit it.
            return list(samples)
        return samples

    def _collates_itself(self) -> bool:
        """Say whether a torch loader is meant to pass samples to our ``collater``."""
        if type(self).collater is not DatasetView.collater:
            return False
        try:
            return self._is_batched_by_fairseq or self.collator is not None
        except ValueError:  # The members of a mix collate differently.
            return False

    def __bool__(self) -> bool:
        return self.traits.unsized or len(self) > 0

    def __iter__(self) -> Iterator[Sample]:
        if self.traits.unsized:
            for ticket in self.tickets(self.epoch):
                yield from self.fetch_tickets([ticket], self.epoch)
            return
        step = 1 if self.traits.runs_user_code else FETCHED_ROWS
        for rows in blocks(0, len(self), step):
            yield from self.__getitems__(rows)

    def collater(self, samples: Samples, **extra_args: Any) -> Any:
        return self.batch(samples, None, self.epoch, **extra_args)

    def batch(
        self, samples: Samples, indices: np.ndarray | None, epoch: int, **options: Any
    ) -> Any:
        """Collate the samples fetched at ``indices``, and add a mix's ``corpus``."""
        if not len(samples):
            return {}
        if indices is None and self.mixed and isinstance(samples, Rows):
            indices = self._indices_of(samples)
        collator = self.collator
        if isinstance(collator, CorpusCollators):
            collator = collator.of(self._corpora_of(samples, indices, epoch))
        if collator is None or getattr(collator, "is_default", False):
            options["padding"] = self.padding
        collate = partial(collator or pad_collate, **options)
        batch = collate(samples)
        if not (self.mixed and isinstance(batch, dict) and batch):
            return batch
        is_stock = "net_input" in batch and "id" in batch
        labels_any = self._labels_any_batch or self.traits.one_corpus
        if (
            is_stock
            and getattr(collator, "is_ready", False)
            and are_ids(samples, indices)
        ):
            # The ids are the indices, in whatever order the collator has left them.
            batch["corpus"] = torch.from_numpy(
                self.corpus_of(batch["id"].numpy(), epoch)
            )
        elif is_stock or (labels_any and "corpus" not in batch):
            corpora = self._corpora_of(samples, indices, epoch)
            if corpora is not None:
                corpora = corpora_in_batch(batch, samples, corpora, collate)
                batch["corpus"] = torch.from_numpy(corpora)
        return batch

    def _corpora_of(
        self, samples: Samples, indices: np.ndarray | None, epoch: int
    ) -> np.ndarray | None:
        """Return the number of each sample's corpus, or None if it is unknown."""
        if indices is not None:
            return self.corpus_of(indices, epoch)
        corpora = Labelled.corpora(samples)
        if corpora is None and (ids := self._indices_of(samples)) is not None:
            return self.corpus_of(ids, epoch)
        return corpora

    def _indices_of(self, samples: Samples) -> np.ndarray | None:
        """Return the samples' ids, if ``fetch`` has set those to the indices."""
        ids = None if self.traits.own_ids else ids_in(samples)
        return (
            ids if ids is not None and 0 <= ids.min() <= ids.max() < len(self) else None
        )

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
        # fairseq passes its seed by seeding NumPy. The state is hashed, not drawn
        # from, so that a second call gives the same order.
        state: Any = np.random.get_state()
        key = key_of(zlib.crc32(state[1].tobytes()), state[2], self.epoch)
        parts = ((r, self.lengths(r, self.epoch)) for r in blocks(0, len(self)))
        order = by_length(parts, len(self), key if self.shuffle else None)
        return order.indices.astype(np.int64)

    def filter_indices_by_size(
        self, indices: Iterable[int], max_sizes: Any
    ) -> tuple[np.ndarray, list[int]]:
        rows = self._checked(indices)
        if not len(rows):
            return rows, []
        lengths = self._lengths_of(rows)
        over = too_long(lengths, max_sizes)
        if any(self.budgets):
            budgets = np.array([budget or np.inf for budget in self.budgets])
            is_over = longest(lengths) > budgets[self.corpus_of(rows, self.epoch)]
            over = is_over if over is None else over | is_over
        return (rows, []) if over is None else (rows[~over], rows[over].tolist())

    def batch_by_size(
        self,
        indices: Iterable[int],
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        required_batch_size_multiple: int = 1,
    ) -> list[np.ndarray]:
        self.refuse_if_steered("fairseq's own iterator")
        self._is_batched_by_fairseq = True
        rows = self._checked(indices)
        if not len(rows):
            return []
        for part in self.descendants():
            part.expect_single_batches(self.epoch)
        limits = BatchLimits(max_tokens, max_sentences, required_batch_size_multiple)
        if self.get_batch_shapes() is not None and not self.traits.one_corpus:
            return [np.asarray(b) for b in super().batch_by_size(rows, *limits) if b]
        order = Sorted.of(rows, self.num_tokens_vec(rows))
        locate = partial(self.locate, epoch=self.epoch)
        corpus_of = partial(self.corpus_of, epoch=self.epoch)
        each = [limits.within(budget) for budget in self.budgets]
        if (
            len(rows) < len(self)
            and max_tokens
            and max_tokens < max(filter(None, self.budgets), default=0)
        ):
            raise ValueError(
                "fairseq's own iterator drops every row over --max-tokens, whatever "
                "its corpus's max_tokens. Make --max-tokens the largest budget, or "
                "give the task to register_recipe_task"
            )
        rows, bounds, _ = cut_batches(
            order, each, locate, corpus_of if self.traits.one_corpus else None
        )
        return [rows[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]


class ByUse(DatasetView):
    """A dataset that implements ``fetch_uses`` and ``lengths_of_uses``."""

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return self.fetch_uses(indices, Uses(epoch))

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return self.lengths_of_uses(indices, Uses(epoch))
