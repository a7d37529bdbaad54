"""What every dataset supplies, and what holds for one that makes its own rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import FairseqDataset

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import Lengths, blocks, counted, join_lengths
from fairseq_ext.core.quotas import Branch
from fairseq_ext.datasets.nesting import ADVICE, held
from fairseq_ext.datasets.traits import Traits, comes_from, reads_epoch
from fairseq_ext.samples.rows import Samples, with_ids
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import digest, measure

logger = logging.getLogger(__name__)

Collator = Callable[..., Any]
#: Rows read at a time where each becomes a Python object.
FETCHED_ROWS = 256


class Drop(NamedTuple):
    """Rows that were left out, and why."""

    reason: str
    rows: int
    tokens: int


class Source(FairseqDataset):
    """The three duties of a source, then answers that ``Wrapper`` derives instead."""

    #: The datasets that it reads, if it says so.
    children: Sequence[Any] = ()
    own_traits = Traits(runs_user_code=True)
    #: What the rows that it leaves out are counted under, if it leaves any out.
    drop_reason: str | None = None
    #: How an epoch is shared among the children, if the dataset is a ``Mix``.
    quota_tree: Branch | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        """Return the samples at ``indices`` (int64, in range): a list, or ``Rows``."""
        raise NotImplementedError

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        """Return the rows' lengths by field. By default all are measured, once."""
        tables = self.__dict__.setdefault("_measured", {})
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

    def token_file(self, epoch: int) -> IndexedFile | None:
        """Return the token file whose rows are exactly this dataset's, if any."""
        return None

    def expect_single_batches(self, epoch: int) -> None:
        """Prepare to be asked for one batch at a time. Called before workers start."""

    @cached_property
    def traits(self) -> Traits:
        """Its own traits, its children's, and those that a user's code implies."""
        cls, route = type(self), getattr(type(self), "route", None)
        varies = any(map(reads_epoch, (cls.fetch, cls.lengths, route)))
        if "varies_by_epoch" in vars(self) or cls.varies_by_epoch is not _DERIVED:
            varies = bool(self.varies_by_epoch)
        moves = reads_epoch(route) or any(part.traits.rows_vary for part in self.below)
        is_ours = comes_from(cls.fetch, "fairseq_ext")
        own = self.own_traits | Traits(varies, varies, varies and moves, not is_ours)
        return reduce(Traits.__or__, (child.traits for child in self.children), own)

    @cached_property
    def varies_by_epoch(self) -> bool:
        """Whether a sample can differ between epochs."""
        return self.traits.samples_vary

    @cached_property
    def below(self) -> Sequence[Any]:
        """Its children or, if it names none, those of our datasets that it holds."""
        return self.children or list(held(self, Source))

    def descendants(self) -> Iterator[Any]:
        yield self
        for part in self.below:
            yield from part.descendants()

    @cached_property
    def mixed(self) -> dict[str, Any]:
        """The corpora that it mixes, by name; none if it is one corpus itself."""
        if any(len(part.mixed) > 1 for part in self.below):
            logger.warning(
                "%s holds a mix, but does not say where each row comes from, so it "
                "counts as one corpus. %s",
                *(type(getattr(self, "dataset", self)).__name__, ADVICE),
            )
        return {}

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        """Return each row's position in ``corpus_names``."""
        return np.zeros(len(indices), np.int64)

    def renumbered(self, samples: Samples, indices: np.ndarray, epoch: int) -> Samples:
        """Set each ``id`` to the row's index here, but leave those that are data."""
        if not self.traits.own_ids:
            return with_ids(samples, indices)
        is_data = [corpus.traits.own_ids for corpus in self.mixed.values()]
        if all(is_data):
            return samples
        both = with_ids(samples, indices), samples
        return [
            both[is_data[c]][n] for n, c in enumerate(self.corpus_of(indices, epoch))
        ]

    def drops(self, epoch: int) -> list[Drop]:
        """Return the rows left out on the way here, counted by reason."""
        found = [part.drops(epoch) for part in self.below]
        if len(found) > 1 and all(len(part) == len(self) for part in self.below):
            return max(found, key=lambda drops: sum(drop.rows for drop in drops))
        return [drop for drops in found for drop in drops]

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        return [(0, drop) for drop in self.drops(epoch)]

    def locate(self, index: int, epoch: int) -> str:
        """Say where a row comes from, for an error message."""
        return f"row {index}"

    @property
    def collator(self) -> Collator | None:
        """The function that makes batches, if the dataset has one of its own."""
        return None

    @cached_property
    def padding(self) -> dict[str, int]:
        """The id that pads each field of tokens, where a dictionary tells it."""
        return next((part.padding for part in self.below if part.padding), {})

    def enter_epoch(self, epoch: int) -> None:
        """Do what must happen in the main process before workers copy the dataset."""
        for child in self.children:
            child.enter_epoch(epoch)

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        """Return which rows of which children a fetch reads. By default, the same."""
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

    def replays(self, epoch: int) -> list[str]:
        """Return a hash of what each stream inside gave in ``epoch``."""
        return [found for child in self.children for found in child.replays(epoch)]


_DERIVED = Source.varies_by_epoch
