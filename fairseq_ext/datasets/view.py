"""The base class of every dataset here."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths, blocks, counted, join_lengths
from fairseq_ext.core.stored import StoredArray
from fairseq_ext.datasets.hooks import FairseqHooks
from fairseq_ext.samples.padding import pad_collate
from fairseq_ext.samples.rows import Sample, Samples
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import digest, measure

Collator = Callable[..., Any]
#: A row's position, and whatever the main process had to read to get there.
Ticket = tuple[int, Any]

_MEASURED_ROWS = 256


class Drop(NamedTuple):
    """Rows that were left out, and why."""

    reason: str
    rows: int
    tokens: int


class DatasetView(FairseqHooks):
    """A ``FairseqDataset`` made from ``__len__``, ``fetch`` and ``lengths``.

    The epoch is an argument of both methods, so a dataset needs no state and works
    alike in every worker. If either reads it, the dataset is taken to vary by epoch;
    set ``varies_by_epoch = False`` if they only pass it on to no effect.

    Example:
        >>> class Ramps(DatasetView):
        ...     def __len__(self):
        ...         return 3
        ...     def fetch(self, indices, epoch):
        ...         return [torch.arange(i + 1) for i in indices]
        ...     def lengths(self, indices, epoch):
        ...         return {"tokens": indices + 1}
        >>> Ramps().num_tokens(2)
        3
    """

    #: Classes built on this one, which enter themselves to serve ``map`` and the like.
    _wrappers: ClassVar[dict[str, Callable[..., DatasetView]]] = {}

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        """Return the samples at ``indices`` (int64, in range): a list, or ``Rows``."""
        raise NotImplementedError

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        """Return the rows' lengths by field. By default all are measured, once."""
        tables = self.__dict__.setdefault("_measured", {})
        key = epoch if self.varies_by_epoch else 1
        if key not in tables:
            parts = blocks(0, len(self), _MEASURED_ROWS)
            found = [measure(self.fetch(rows, epoch)) for rows in parts]
            table = join_lengths(found or [measure([])])
            for old in set(tables) - {1}:
                del tables[old]
            tables[key] = {
                field: StoredArray(column.astype(np.int32), keep=key == 1)
                for field, column in table.items()
            }
        return {f: column.array.take(indices) for f, column in tables[key].items()}

    def map(self, fn: Any, *args: Any, **options: Any) -> DatasetView:
        """Return ``MappedDataset(self, fn, ...)``."""
        return self._wrappers["map"](self, fn, *args, **options)

    def filter(self, predicate: Any = None, **options: Any) -> DatasetView:
        """Return ``FilteredDataset(self, predicate, ...)``."""
        return self._wrappers["filter"](self, predicate, **options)

    def collate(self, collate_fn: Any = None, **options: Any) -> DatasetView:
        """Return ``CollatingDataset(self, collate_fn, ...)``."""
        return self._wrappers["collate"](self, collate_fn, **options)

    # What a dataset is like. A wrapper is whatever its children make it.

    @property
    def children(self) -> Sequence[DatasetView]:
        return ()

    @cached_property
    def varies_by_epoch(self) -> bool:
        """Whether a sample can differ between epochs."""
        return (
            self.rows_vary
            or any(child.varies_by_epoch for child in self.children)
            or any(map(_may_use_epoch, (type(self).fetch, type(self).lengths)))
        )

    @cached_property
    def rows_vary(self) -> bool:
        """Whether an index can mean another row, and not just other noise."""
        return any(child.rows_vary for child in self.children)

    @cached_property
    def lengths_vary(self) -> bool:
        """Whether a row's lengths can differ between epochs."""
        if not self.children:
            return self.varies_by_epoch
        return self.rows_vary or any(child.lengths_vary for child in self.children)

    @cached_property
    def columnar(self) -> bool:
        """Whether it runs only our array code, so many batches can be one fetch."""
        return bool(self.children) and all(c.columnar for c in self.children)

    @cached_property
    def keeps_workers(self) -> bool:
        """Whether a worker's copy stays good for later epochs."""
        return all(child.keeps_workers for child in self.children)

    @cached_property
    def numbered(self) -> bool:
        """Whether an integer ``id`` is fairseq's row number, not the user's data."""
        return all(child.numbered for child in self.children)

    @cached_property
    def sized(self) -> bool:
        """Whether it has a length and can be read in any order."""
        return all(child.sized for child in self.children)

    @cached_property
    def shuffle(self) -> bool:  # type: ignore[override]
        return not self.children or any(child.shuffle for child in self.children)

    @cached_property
    def supports_prefetch(self) -> bool:
        return any(child.supports_prefetch for child in self.children)

    @cached_property
    def supports_fetch_outside_dataloader(self) -> bool:
        return all(c.supports_fetch_outside_dataloader for c in self.children)

    @property
    def can_reuse_epoch_itr_across_epochs(self) -> bool:
        # A reused iterator keeps its batches, and its workers never hear set_epoch.
        return self.keeps_workers and not (self.varies_by_epoch or self.shuffle)

    # Epochs, prefetching and collation.

    def set_epoch(self, epoch: int) -> None:
        self.epoch = int(epoch)
        self.enter_epoch(self.epoch)

    def enter_epoch(self, epoch: int) -> None:
        """Do what must happen in the main process before workers copy the dataset."""
        for child in self.children:
            child.enter_epoch(epoch)

    def prefetch(self, indices: Iterable[int]) -> None:
        if self.supports_prefetch:
            self.prefetch_rows(self._checked(indices), self.epoch)

    def prefetch_rows(self, indices: np.ndarray, epoch: int) -> None:
        for child in self.children:
            if child.supports_prefetch:
                child.prefetch_rows(indices, epoch)

    @property
    def collator(self) -> Collator | None:
        """The function that makes batches, if the dataset has one of its own."""
        return None

    def collater(self, samples: Samples, **extra_args: Any) -> Any:
        return self.batch(samples, None, self.epoch, **extra_args)

    def batch(
        self,
        samples: Samples,
        indices: np.ndarray | None,
        epoch: int,
        **extra_args: Any,
    ) -> Any:
        """Collate. A mix adds ``corpus`` to a batch that has fairseq's layout."""
        if not len(samples):
            return {}
        batch = (self.collator or pad_collate)(samples, **extra_args)
        if isinstance(batch, dict) and "net_input" in batch and "id" in batch:
            corpus = self.corpus_of(np.asarray(batch["id"]), epoch)
            if corpus is not None:
                batch["corpus"] = torch.from_numpy(corpus)
        return batch

    # Reading in order, which also works where the size is unknown.

    def __bool__(self) -> bool:
        return not self.sized or len(self) > 0

    def __iter__(self) -> Iterator[Sample]:
        if self.sized:
            for rows in blocks(0, len(self), _MEASURED_ROWS if self.columnar else 1):
                yield from self.__getitems__(rows)
        else:
            for ticket in self.pull(self.epoch):
                yield from self.finish([ticket], self.epoch)

    def pull(self, epoch: int) -> Iterator[Ticket]:
        """Yield a ticket for each row: the part of reading that must go in order."""
        return ((position, None) for position in range(len(self)))

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        """Turn tickets into samples: the part that any worker can do."""
        return self.fetch(positions_of(tickets), epoch)

    # Structure: what mixes, filters and reports need to know.

    def push(self, wrap: Callable[[DatasetView], DatasetView]) -> DatasetView:
        """Apply a row-wise wrapper to each corpus, below any mixing or shuffling."""
        return wrap(self)

    def unshuffled(self) -> DatasetView:
        """Return the same rows in an order that does not change."""
        return self

    def unfiltered(self) -> tuple[DatasetView, np.ndarray | None]:
        """Return the dataset before it dropped rows, and the rows kept, if it did."""
        return self, None

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        """Return lengths that no epoch exceeds, so that a filter can hold for all."""
        return self.lengths(indices, 1)

    @property
    def corpora(self) -> dict[str, DatasetView]:
        """The corpora that it mixes, by name; nested names are ``german/news``."""
        return {"data": self}

    @property
    def corpus_names(self) -> list[str]:
        return list(self.corpora)

    def runs(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the corpus of each run of indices, and the bounds of the runs."""
        return np.zeros(1, np.int64), np.array([0, len(self)])

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray | None:
        """Return each row's position in ``corpus_names``; None if this is no mix."""
        return None

    @property
    def stages(self) -> list[int]:
        """The epochs at which the mix changes, and 1."""
        return [1]

    @property
    def mixing(self) -> str:
        """``passes`` (whole ones, or no mix at all), ``ratios`` or ``weights``."""
        return "passes"

    def drops(self, epoch: int) -> list[Drop]:
        return [drop for child in self.children for drop in child.drops(epoch)]

    def inner_attr(self, attr: str, index: int, epoch: int) -> Any:
        """Return an attribute of the source that a row comes from."""
        return getattr(self, attr, None)

    def checksum(self, epoch: int) -> str:
        """Return a cheap hash of the data, to notice that it has changed."""
        if self.children:
            return f"{key_of(*(child.checksum(epoch) for child in self.children)):x}"
        count = min(len(self), 4) if self.supports_fetch_outside_dataloader else 0
        rows = np.linspace(0, len(self) - 1, count, dtype=int)
        with seeded(0):
            samples = self.fetch(rows, epoch) if len(rows) else []
        # Decoded audio may differ in its last bit between machines.
        return f"{len(self)}:{digest(samples, floats=False)}"

    def replays(self, epoch: int) -> list[str]:
        """Return a hash of what each stream inside gave in ``epoch``."""
        return [found for child in self.children for found in child.replays(epoch)]

    def token_moments(self, epoch: int) -> tuple[int, float]:
        """Return the sum of the rows' ``ntokens``, and of their squares."""
        known = self.__dict__.setdefault("_moments", {})
        if epoch not in known:
            total, squares = 0, 0.0
            for rows in blocks(0, len(self)):
                tokens = counted(self.lengths(rows, epoch)).astype(np.float64)
                total += int(tokens.sum())
                squares += float(np.square(tokens, out=tokens).sum())
            for old in set(known) - {1}:
                del known[old]
            known[epoch] = total, squares
        return known[epoch]


def _may_use_epoch(method: Any) -> bool:
    """Say whether a user's ``fetch`` or ``lengths`` ever reads its epoch argument."""
    code = getattr(method, "__code__", None)
    if getattr(method, "__module__", "").startswith("fairseq_ext."):
        return False  # Ours say so themselves.
    if code is None or code.co_argcount < 3:
        return True
    name = code.co_varnames[2]
    used = (step.argval for step in dis.get_instructions(code))
    return any(
        value == name or (type(value) is tuple and name in value) for value in used
    )


def positions_of(tickets: Sequence[Ticket]) -> np.ndarray:
    return np.fromiter((ticket[0] for ticket in tickets), np.int64, len(tickets))
