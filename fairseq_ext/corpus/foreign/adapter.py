"""Turning any dataset, sequence or iterable into a ``DatasetView``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from fairseq.data import LRUCacheDataset

from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.corpus.contract import Drop
from fairseq_ext.corpus.foreign.introspection import (
    is_deterministic,
    is_storage,
    own_planning,
    reads_batches,
    uses_epoch,
)
from fairseq_ext.corpus.foreign.layouts import collating_part
from fairseq_ext.corpus.foreign.lengths import declared_lengths
from fairseq_ext.corpus.foreign.plain import PlainCollator, PlainReader, plain_reader
from fairseq_ext.corpus.foreign.stock_places import stock_places
from fairseq_ext.corpus.measured import measured
from fairseq_ext.corpus.record import Corpus, record_of
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.sources.stream import StreamDataset
from fairseq_ext.corpus.traits import Traits, comes_from
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Samples
from fairseq_ext.samples.seeding import reseed, seeded

#: If a user's subclass overrides one of these, calling its ``fetch`` would bypass it.
_OWN_HOOKS = ("__getitem__", "set_epoch", "collater")
#: By ``id``, the epoch last set on each foreign dataset. Adapters may share one.
_last_told: dict[int, int] = {}


def as_view(dataset: Any, *, seed: int = 1) -> DatasetView:
    """Return any dataset, sequence or iterable as a :class:`DatasetView`."""
    if isinstance(dataset, DatasetView):
        own = any(_overrides(dataset, hook) for hook in _OWN_HOOKS)
        return Subclassed(dataset) if own or dataset.has_own_rows else dataset
    if not isinstance(dataset, str | bytes | Mapping):
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if indexed and not isinstance(dataset, torch.utils.data.IterableDataset):
            reader = plain_reader(dataset)
            return PlainAdapter(reader, seed) if reader else Adapter(dataset, seed)
        if isinstance(dataset, Iterable):
            return StreamDataset(dataset)
    raise TypeError(
        f"expected a dataset, a sequence or an iterable, not {type(dataset).__name__}"
    )


def _overrides(dataset: DatasetView, hook: str) -> bool:
    return getattr(type(dataset), hook) is not getattr(DatasetView, hook)


def as_corpus(dataset: Any, *, seed: int = 1) -> Corpus:
    """Return any dataset as a record, to be mixed, sliced, filtered or mapped."""
    view = as_view(dataset, seed=seed)
    if fault := getattr(view, "own_planning", None):
        raise ValueError(
            f"{type(getattr(view, 'dataset', view)).__name__} {fault}, which would be "
            "lost in a mix, slice, filter or map. Train on it alone, with no recipe "
            "for its split, or mix the datasets that it holds"
        )
    return record_of(view)


def sized_corpus(dataset: Any) -> Corpus:
    corpus = as_corpus(dataset)
    if corpus.traits.unsized:
        raise TypeError(
            "rows cannot be chosen or shuffled where the size is unknown. Give the "
            "dataset an epoch_size, or use BatchLoader's slice or shuffle_buffer"
        )
    return corpus


class Adapter(DatasetView):
    """A map-style dataset or a sequence, which must keep each row at its index.

    Its ``set_epoch`` is called before a read, in whichever process reads. The global
    random generators are seeded for each use of a row, so that its noise is new each
    time, and the same after a restart.
    """

    def __init__(self, dataset: Any, seed: int = 1) -> None:
        self.dataset = dataset
        self._seed = seed
        self._size = len(dataset)
        self._declared: dict[int, Lengths | None] = {}
        self._told: int | None = None
        self._prefetched = np.empty(0, np.int64)
        self._is_random = not is_deterministic(dataset)
        self._is_batched = reads_batches(dataset)
        self._is_stable = getattr(dataset, "can_reuse_epoch_itr_across_epochs", True)
        self.varies_by_epoch = not self._is_stable or uses_epoch(dataset)
        self.supports_prefetch = bool(getattr(dataset, "supports_prefetch", False))
        # fairseq's own datasets seed their noise themselves, by the index.
        is_stock = comes_from(type(dataset), "fairseq")
        if is_storage(dataset):
            self.own_traits = Traits(has_objects=True)
        self.own_traits |= Traits(
            holds_rows=self.supports_prefetch or not self._is_stable,
            varies_by_use=self._is_random and not (is_stock or self._is_batched),
        )
        self.supports_fetch_outside_dataloader = getattr(
            dataset, "supports_fetch_outside_dataloader", True
        )
        self.shuffle = getattr(dataset, "shuffle", True) is not False

    def __len__(self) -> int:
        return self._size

    @cached_property
    def own_planning(self) -> str | None:
        with seeded(0):
            return own_planning(self.dataset)

    def enter_epoch(self, epoch: int) -> None:
        self._told = _last_told[id(self.dataset)] = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
            # Masked LM rows are cached by index alone, across epochs.
            LRUCacheDataset.__getitem__.cache_clear()
            if len(self.dataset) != self._size:
                raise ValueError(
                    f"{type(self.dataset).__name__} has {len(self.dataset):,} rows in "
                    f"epoch {epoch}, but had {self._size:,}. Keep its length fixed, or "
                    "make it a StreamDataset"
                )

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return self.fetch_uses(indices, Uses(epoch))

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        epoch = uses.epoch
        for part in self.below:  # Ours inside it get their epoch through it.
            part._epoch_channel.mute_in_worker()
        if not epoch == self._told == _last_told.get(id(self.dataset)):
            self.enter_epoch(epoch)
        if self.supports_prefetch and not self._has_prefetched(indices):
            # fairseq reads its first batch before it prefetches.
            self.prefetch(indices)
        rows, dataset = indices.tolist(), self.dataset
        if not self._is_random:
            return [dataset[row] for row in rows]
        with seeded(key_of(self._seed, epoch, *rows[:1])):
            if self._is_batched:
                return list(dataset.__getitems__(rows))
            samples = []
            numbers = uses.numbered(indices, self._size).tolist()
            for row, number in zip(rows, numbers, strict=True):
                reseed(key_of(self._seed, epoch, number))
                samples.append(dataset[row])
        return samples

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return self.lengths_of_uses(indices, Uses(epoch))

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        epoch = uses.epoch
        key = 1 if self._is_stable else epoch
        if key not in self._declared:
            self.enter_epoch(epoch)
            self._declared = {key: declared_lengths(self.dataset)}
        table = self._declared[key]
        # Sizes that were copied from a dataset of ours hold for its first epoch only.
        is_stale = epoch > 1 and any(part.traits.lengths_vary for part in self.below)
        if table is not None and not (is_stale and self.varies_by_epoch):
            return {field: column[indices] for field, column in table.items()}
        if self.varies_by_epoch and self.traits.varies_by_use and not uses.are_usual:
            return measured(
                lambda at: self.fetch_uses(indices[at], uses.take(at)), len(indices)
            )
        return super().lengths(indices, epoch)

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return stock_places(self.dataset, indices, uses)

    def _has_prefetched(self, indices: np.ndarray) -> bool:
        rows = self._prefetched
        if not len(rows):
            return False
        nearest = rows.take(rows.searchsorted(indices), mode="clip")
        return bool((nearest == indices).all())

    def prefetch(self, indices: Iterable[int]) -> None:
        self._prefetched = np.unique(np.asarray(indices))
        self.dataset.prefetch(self._prefetched.tolist())

    @property
    def collator(self) -> Collator | None:
        return None if collating_part(self.dataset) is None else self.dataset.collater

    def get_batch_shapes(self) -> Any:
        try:
            return self.dataset.get_batch_shapes()
        except AttributeError:  # Also from a fairseq wrapper around a plain dataset.
            return None

    def drops(self, epoch: int) -> list[Drop]:
        drops = super().drops(epoch)
        # fairseq's raw audio datasets list the clips that were too short.
        if skipped := len(getattr(self.dataset, "skipped_indices", ())):
            return [*drops, Drop("min_sample_size", skipped, 0)]
        return drops


class PlainAdapter(Adapter):
    """One of fairseq's plainest datasets, whose rows are read from its token files."""

    own_traits = Traits()

    def __init__(self, reader: PlainReader, seed: int = 1) -> None:
        super().__init__(reader.dataset, seed)
        self._reader = reader
        #: If so, each row has an id beside the fields of ``token_files``, and a user
        #: may yet set an option with which those are no longer its rows.
        self.is_stock_pairs = reader.is_pairs

    def token_files(self) -> dict[str, TokenFiles] | None:
        return self._reader.token_files()

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        rows = self._reader.read(indices)
        return super().fetch_uses(indices, uses) if rows is None else rows

    @cached_property
    def collator(self) -> Collator | None:
        is_bare = collating_part(self.dataset) is None
        return None if is_bare else PlainCollator(self._reader)

    def checksum(self, epoch: int) -> str:
        # Saved positions hold the hash of the samples as the dataset itself makes them.
        return Adapter(self.dataset, self._seed).checksum(epoch)


class Subclassed(SameRows):
    """Reads a user's subclass of our datasets through the hooks that it overrides."""

    own_traits = Traits(runs_user_code=True)

    def enter_epoch(self, epoch: int) -> None:
        self.inner.set_epoch(epoch)

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        self.inner._epoch_channel.mute_in_worker()
        if self.inner.epoch != uses.epoch:
            self.enter_epoch(uses.epoch)
        return self.inner.__getitems__(indices)

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        return self.inner.lengths(indices, uses.epoch)

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        if self.inner.has_own_rows or _overrides(self.inner, "__getitem__"):
            return Places.of(None, indices + 1)  # It may give any row for an index.
        return super().places(indices, uses)

    @property
    def collator(self) -> Collator | None:
        own = _overrides(self.inner, "collater")
        return self.inner.collater if own else self.inner.collator
