"""Turning any dataset, sequence or iterable into a ``DatasetView``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from fairseq.data import LRUCacheDataset

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.corpus.contract import Collator, Drop
from fairseq_ext.corpus.foreign.introspection import (
    is_deterministic,
    own_planning,
    reads_batches,
    uses_epoch,
)
from fairseq_ext.corpus.foreign.layouts import collating_part
from fairseq_ext.corpus.foreign.lengths import declared_lengths
from fairseq_ext.corpus.routed import RowWise
from fairseq_ext.corpus.sources.stream import StreamDataset
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.facade import Facade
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
        return Subclassed(dataset) if own else dataset
    if not isinstance(dataset, str | bytes | Mapping):
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if indexed and not isinstance(dataset, torch.utils.data.IterableDataset):
            return Adapter(dataset, seed)
        if isinstance(dataset, Iterable):
            return StreamDataset(dataset)
    raise TypeError(
        f"expected a dataset, a sequence or an iterable, not {type(dataset).__name__}"
    )


def _overrides(dataset: DatasetView, hook: str) -> bool:
    return getattr(type(dataset), hook) is not getattr(DatasetView, hook)


def inner_view(dataset: Any, *, seed: int = 1) -> DatasetView:
    """Return ``as_view(dataset)`` for use as a child, without any needless facade."""
    view = as_view(dataset, seed=seed)
    if isinstance(view, Adapter) and view.own_planning:
        raise ValueError(
            f"{type(view.dataset).__name__} {view.own_planning}, which would be lost "
            "in a mix, slice, filter or map. Train on it alone, with no recipe for its "
            "split, or mix the datasets that it holds"
        )
    if (
        isinstance(view, Facade)
        and view.commutes
        and view.shuffle == view.inner.shuffle
    ):
        return view.inner
    return view


class Adapter(DatasetView):
    """A map-style dataset or a sequence, which must keep each row at its index.

    Its ``set_epoch`` is called before a read, in whichever process reads. The global
    random generators are seeded for each row, so that its noise is new in each epoch
    and the same after a restart.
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
        self.own_traits |= Traits(
            holds_rows=self.supports_prefetch or not self._is_stable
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
            for row in rows:
                reseed(key_of(self._seed, epoch, row))
                samples.append(dataset[row])
        return samples

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        key = 1 if self._is_stable else epoch
        if key not in self._declared:
            self.enter_epoch(epoch)
            self._declared = {key: declared_lengths(self.dataset)}
        table = self._declared[key]
        # Sizes that were copied from a dataset of ours hold for its first epoch only.
        is_stale = epoch > 1 and any(part.traits.lengths_vary for part in self.below)
        if table is None or (is_stale and self.varies_by_epoch):
            return super().lengths(indices, epoch)
        return {field: column[indices] for field, column in table.items()}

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


class Subclassed(RowWise):
    """Reads a user's subclass of our datasets through the hooks that it overrides."""

    own_traits = Traits(runs_user_code=True)

    def enter_epoch(self, epoch: int) -> None:
        self.inner.set_epoch(epoch)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        self.inner._epoch_channel.mute_in_worker()
        if self.inner.epoch != epoch:
            self.enter_epoch(epoch)
        return self.inner.__getitems__(indices)

    @property
    def collator(self) -> Collator | None:
        own = _overrides(self.inner, "collater")
        return self.inner.collater if own else self.inner.collator
