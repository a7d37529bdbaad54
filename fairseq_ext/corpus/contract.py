"""The methods of every dataset, with the defaults for one that makes its own rows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np
from fairseq.data import FairseqDataset

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import Lengths, blocks, counted, join_lengths
from fairseq_ext.core.quotas import Branch
from fairseq_ext.core.watch import Watch
from fairseq_ext.corpus.nesting import ADVICE, held
from fairseq_ext.corpus.traits import Traits, comes_from, reads_epoch
from fairseq_ext.samples.rows import Samples, with_ids
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import digest, measure

if TYPE_CHECKING:
    from fairseq_ext.corpus.view import DatasetView

logger = logging.getLogger(__name__)

Collator = Callable[..., Any]
#: How many rows are fetched at a time when each becomes a Python object.
FETCHED_ROWS = 256
Value = TypeVar("Value")


class derived(cached_property[Value]):
    """A cached property that is computed again if a wrapper's children are replaced."""


@cache
def derived_names(cls: type) -> frozenset[str]:
    """Return the names that ``cls`` or one of its bases declares as ``derived``."""
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return frozenset(name for name, value in members if isinstance(value, derived))


class Drop(NamedTuple):
    """Rows that were left out, and why."""

    reason: str
    rows: int
    tokens: int


class Source(FairseqDataset):
    """Subclasses implement ``__len__``, ``fetch`` and, for speed, ``lengths``.

    The other methods have defaults that suit a single corpus. ``Wrapper`` overrides
    them, and ``DatasetView`` adds fairseq's hooks.
    """

    #: The datasets that this one reads from, if it declares them.
    children: Sequence[DatasetView] = ()
    #: Its traits apart from its children's. By default, ``fetch`` may be a user's.
    own_traits = Traits(runs_user_code=True)
    #: The reason that the log gives for the rows that it drops, if it can drop any.
    drop_reason: str | None = None
    #: How an epoch is shared among the children, if the dataset is a ``Mix``.
    quota_tree: Branch | None = None
    #: The files that it has mapped into memory, if a user could write over them.
    file_watch: Watch | None = None

    @derived
    def _measured_lengths(self) -> dict[int, dict[str, StoredArray]]:
        """By epoch: the first, and the latest."""
        return {}

    @derived
    def _token_moments(self) -> dict[int, tuple[int, float]]:
        """By epoch: the first, and the latest."""
        return {}

    def __len__(self) -> int:
        raise NotImplementedError

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        """Return the samples at ``indices`` (int64, in range): a list, or ``Rows``."""
        raise NotImplementedError

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        """Return the rows' lengths by field. By default every row is fetched once."""
        tables = self._measured_lengths
        key = epoch if self.traits.samples_vary else 1
        if key not in tables:
            parts = blocks(0, len(self), FETCHED_ROWS)
            found = [measure(self.fetch(rows, epoch)) for rows in parts]
            for old in set(tables) - {1}:
                del tables[old]
            tables[key] = {
                field: StoredArray(column.astype(np.int32), keep=key == 1)
                for field, column in join_lengths(found or [measure([])]).items()
            }
        return {f: column.array.take(indices) for f, column in tables[key].items()}

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        """Return lengths that no epoch exceeds, so that a filter can hold for all."""
        return self.lengths(indices, 1)

    def token_moments(self, epoch: int) -> tuple[int, float]:
        """Return the sum of the rows' ``ntokens``, and the sum of their squares."""
        known = self._token_moments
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

    def token_file(self, epoch: int) -> IndexedFile | None:
        """Return the token file whose rows are exactly this dataset's, if any."""
        return None

    def expect_single_batches(self, epoch: int) -> None:
        """Prepare to be asked for one batch at a time. Called before workers start."""

    @derived
    def traits(self) -> Traits:
        """Its own traits, its children's, and those inferred from a user's methods."""
        cls, route = type(self), getattr(type(self), "route", None)
        varies = any(map(reads_epoch, (cls.fetch, cls.lengths, route)))
        is_overridden = cls.varies_by_epoch is not Source.varies_by_epoch
        if is_overridden or "varies_by_epoch" in vars(self):
            varies = bool(self.varies_by_epoch)
        moves = reads_epoch(route) or any(part.traits.rows_vary for part in self.below)
        is_ours = comes_from(cls.fetch, "fairseq_ext")
        own = self.own_traits | Traits(
            samples_vary=varies,
            lengths_vary=varies,
            rows_vary=varies and moves,
            runs_user_code=not is_ours,
        )
        return reduce(Traits.__or__, (child.traits for child in self.children), own)

    @cached_property
    def varies_by_epoch(self) -> bool:
        """Whether a sample can differ between epochs."""
        return self.traits.samples_vary

    @derived
    def below(self) -> Sequence[DatasetView]:
        """Its children or, if it declares none, our datasets among its attributes."""
        return self.children or list(held(self, Source))

    def descendants(self) -> Iterator[DatasetView]:
        """Yield this dataset, and all those below it at any depth."""
        yield cast("DatasetView", self)  # It is the only direct subclass.
        for part in self.below:
            yield from part.descendants()

    @derived
    def mixed(self) -> dict[str, DatasetView]:
        """The corpora that it mixes, by name. Empty if it is a single corpus."""
        if any(len(part.mixed) > 1 for part in self.below):
            logger.warning(
                "%s holds a mix, but does not say where each row comes from, so it "
                "counts as one corpus. %s",
                type(getattr(self, "dataset", self)).__name__,
                ADVICE,
            )
        return {}

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        """Return each row's position in ``corpus_names``."""
        return np.zeros(len(indices), np.int64)

    def renumbered(self, samples: Samples, indices: np.ndarray, epoch: int) -> Samples:
        """Set each sample's ``id`` to its index, unless that id is the user's data."""
        if not self.traits.own_ids:
            return with_ids(samples, indices)
        is_data = [corpus.traits.own_ids for corpus in self.mixed.values()]
        if all(is_data):
            return samples
        numbered = with_ids(samples, indices)
        return [
            samples[n] if is_data[corpus] else numbered[n]
            for n, corpus in enumerate(self.corpus_of(indices, epoch))
        ]

    def drops(self, epoch: int) -> list[Drop]:
        """Return the rows dropped by this dataset and those below it, by reason."""
        found = [part.drops(epoch) for part in self.below]
        if len(found) > 1 and all(len(part) == len(self) for part in self.below):
            # The parts are fields of the same rows, so a dropped row counts once.
            return max(found, key=lambda drops: sum(drop.rows for drop in drops))
        return [drop for drops in found for drop in drops]

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        """Return ``drops``, each with its corpus's position in ``corpus_names``."""
        return [(0, drop) for drop in self.drops(epoch)]

    def locate(self, index: int, epoch: int) -> str:
        """Say where a row comes from, for an error message."""
        return f"row {index}"

    @property
    def collator(self) -> Collator | None:
        """The function that makes batches, if the dataset has one of its own."""
        return None

    @derived
    def padding(self) -> dict[str, int]:
        """The padding id of each field of tokens whose dictionary is known."""
        return next((part.padding for part in self.below if part.padding), {})

    def enter_epoch(self, epoch: int) -> None:
        """Get ready for ``epoch`` in the main process, before workers are started."""
        for child in self.children:
            child.enter_epoch(epoch)

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        """Return (child, rows) for all that a fetch reads, so it can be prefetched."""
        return [(number, indices) for number in range(len(self.children))]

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

    def check_files(self, start_method: str | None = None) -> None:
        """Raise if a file that the rows are read from has been written over."""
        if self.file_watch is not None:
            self.file_watch.check(start_method)
        for child in self.children:
            child.check_files(start_method)

    def replays(self, epoch: int) -> list[str]:
        """Return a hash of the rows that each stream inside gave in ``epoch``."""
        return [found for child in self.children for found in child.replays(epoch)]
