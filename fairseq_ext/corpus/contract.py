"""The methods of every dataset, with the defaults for one that makes its own rows."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from fairseq.data import FairseqDataset

from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import BARE, Lengths, blocks, counted, evenly
from fairseq_ext.core.quotas import Branch
from fairseq_ext.core.watch import Watch
from fairseq_ext.corpus.epoch_probe import read_without_epoch, uses_epoch
from fairseq_ext.corpus.lineage import NO_ROWS, UNTRACEABLE, Lineage
from fairseq_ext.corpus.measured import MeasuredLengths
from fairseq_ext.corpus.nesting import ADVICE, held
from fairseq_ext.corpus.sources.raw_text import RawText
from fairseq_ext.corpus.traits import MixKind, Traits, comes_from
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Samples, with_ids
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import digest

logger = logging.getLogger(__name__)

#: Marks the rows that are too long. None marks no row.
LengthTest = Callable[[Lengths], np.ndarray | None]
#: ``DatasetView``, which is the only direct subclass of ``Source``.
View = TypeVar("View", bound="Source[Any]")
#: On so many rows, a user's methods are tried without an epoch.
_TRIED_ROWS = 32


class Drop(NamedTuple):
    """Rows that were left out, and why."""

    reason: str
    rows: int
    tokens: int


class Source(FairseqDataset, Generic[View]):
    """Subclasses implement ``__len__``, ``fetch`` and, for speed, ``lengths``.

    The other methods have defaults that suit a single corpus. ``Routed`` overrides
    them, and ``DatasetView`` adds fairseq's hooks.
    """

    #: The datasets that this one reads from, if it declares them.
    children: Sequence[View] = ()
    #: Its traits apart from its children's. By default, ``fetch`` may be a user's.
    own_traits = Traits(runs_user_code=True)
    #: Whether a filter or a map is applied to each of its children, and not to it.
    passes_steps_down = False
    #: How the mixes that such a filter would get below draw their epochs.
    mix_kind = MixKind.PASSES
    #: Whether each index is the same index of its one child.
    keeps_indices = False
    #: How an epoch is shared among the children, if the dataset is a ``Mix``.
    quota_tree: Branch | None = None
    #: The ``Corpus`` that other datasets are made from, if the dataset is a record.
    own_record: View | None = None
    #: If it is a task's split: the recipe's keys and the data's hashes, by name.
    split_settings: dict[str, str] | None = None
    #: The files that it has mapped into memory, if a user could write over them.
    file_watch: Watch | None = None
    #: The methods that its readers bypass, unless a user's subclass overrides one.
    row_methods: tuple[str, ...] = ()
    #: Whether an index stands for another row in each epoch, by a user's ``route``.
    _moves_rows = False
    #: Whether a user's ``fetch`` was tried, and needed no epoch.
    _ignores_epoch = False

    # Rows and their lengths.

    def __len__(self) -> int:
        raise NotImplementedError

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        """Return the samples at ``indices`` (int64, in range): a list, or ``Rows``."""
        raise NotImplementedError

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        """Return the rows' lengths by field. By default every row is fetched once."""
        uses = Uses(epoch if self.traits.samples_vary else 1)
        read = partial(Source.fetch_uses, self, uses=uses)
        return self._measured.take(indices, uses.epoch, read, len(self))

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        """``fetch``, for a reader who knows which use of each row this is."""
        if self._ignores_epoch:
            return read_without_epoch(self.fetch, indices, type(self).__name__)
        return self.fetch(indices, uses.epoch)

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        return self.lengths(indices, uses.epoch)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        """Return lengths that no epoch exceeds, so that a filter can hold for all."""
        return self.lengths(indices, 1)

    @cached_property
    def _measured(self) -> MeasuredLengths:
        return MeasuredLengths()

    @cached_property
    def _token_moments(self) -> dict[int, tuple[int, float]]:
        """By epoch: the first, and the latest."""
        return {}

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

    def token_files(self) -> dict[str, TokenFiles] | None:
        """Return the files whose rows are exactly this dataset's, by field, if any."""
        return None

    def raw_texts(self) -> Mapping[str, RawText | None]:
        """Return the text of each field; None where its rows have changed since."""
        return {BARE: None} if any(part.raw_texts() for part in self.below) else {}

    def label_files(self) -> Mapping[str, Any]:
        """Return the labels of its clips, by field, if it reads them beside audio."""
        return {}

    def expect_single_batches(self, epoch: int) -> None:
        """Prepare to be asked for one batch at a time. Called before workers start."""

    def enter_epoch(self, epoch: int) -> None:
        """Get ready for ``epoch`` in the main process, before workers are started."""
        for child in self.children:
            child.enter_epoch(epoch)

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        """Return (child, rows) for all that a fetch reads, so it can be prefetched."""
        return [(number, indices) for number in range(len(self.children))]

    # What it is like.

    @cached_property
    def traits(self) -> Traits:
        """Its own traits, its children's, and those found by trying a user's code."""
        is_ours = comes_from(type(self).fetch, "fairseq_ext")
        own = self.own_traits | Traits(runs_user_code=not is_ours)
        # A method that is tried below may ask for the traits.
        self.traits = known = reduce(
            Traits.__or__, (child.traits for child in self.children), own
        )
        is_overridden = type(self).varies_by_epoch is not Source.varies_by_epoch
        if is_overridden or "varies_by_epoch" in vars(self):
            varies = self.varies_by_epoch
        else:
            varies = self._moves_rows or self._reads_epoch()
            if not (varies or is_ours or known.samples_vary):
                self._ignores_epoch = True
        moves = varies and (
            self._moves_rows or any(part.traits.rows_vary for part in self.below)
        )
        return known | Traits(samples_vary=varies, lengths_vary=varies, rows_vary=moves)

    def _reads_epoch(self) -> bool:
        methods = self.fetch, self.lengths
        theirs = [method for method in methods if not comes_from(method, "fairseq_ext")]
        if not theirs or self.traits.unsized:
            return False
        if not self.supports_fetch_outside_dataloader:
            return True
        rows = evenly(len(self), _TRIED_ROWS)
        return any(uses_epoch(method, [rows]) for method in theirs)

    @property
    def has_own_rows(self) -> bool:
        """Whether a user's subclass gives other rows than its base class would."""
        methods = (getattr(type(self), name) for name in self.row_methods)
        return not all(comes_from(method, "fairseq_ext") for method in methods)

    @cached_property
    def varies_by_epoch(self) -> bool:
        """Whether a sample can differ between epochs."""
        return self.traits.samples_vary

    @cached_property
    def variant_count(self) -> int:
        """After so many uses, a row's cached variants begin again."""
        return math.lcm(*(child.variant_count for child in self.children))

    @cached_property
    def below(self) -> Sequence[View]:
        """Its children or, if it declares none, our datasets among its attributes."""
        return self.children or list(held(self, Source))

    def descendants(self: View) -> Iterator[View]:
        """Yield this dataset, and all those below it at any depth."""
        yield self
        for part in self.below:
            yield from part.descendants()

    @property
    def collator(self) -> Collator | None:
        """The function that makes batches, if the dataset has one of its own."""
        return None

    @cached_property
    def budgets(self) -> list[int | None]:
        """Each corpus's own ``max_tokens``, or None where the run's applies."""
        count = max(len(self.mixed), 1)
        given = (part.budgets for part in self.below if any(part.budgets))
        return next((own for own in given if len(own) == count), [None] * count)

    @cached_property
    def padding(self) -> dict[str, int]:
        """The padding id of each field of tokens whose dictionary is known."""
        return next((part.padding for part in self.below if part.padding), {})

    # Where its rows come from.

    @cached_property
    def mixed(self) -> dict[str, View]:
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

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        """Return the rows' files and lines: those of their first field."""
        return Places.of(None, indices + 1)

    def locate(self, index: int, epoch: int) -> str:
        """Say where a row comes from: its file and line, if it has them."""
        return f"row {index}"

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

    # The rows that it has lost.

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

    def filters_applied(self) -> frozenset[object]:
        """Return an object for each filter that has taken rows from it."""
        return frozenset().union(*(part.filters_applied() for part in self.below))

    def lineage(self, to_sources: bool) -> Lineage:
        """Trace rows down to the sources, or only until there is no filter below."""
        if self.traits.unsized:
            return UNTRACEABLE
        if not self.filters_applied():
            return Lineage.whole(len(self))
        parts = self.below
        if len({len(part) for part in parts if not part.traits.unsized}) < 2:
            # They are fields of the same rows, so the most filtered stands for all.
            parts = [max(parts, key=lambda part: len(part.filters_applied()))]
        found = Lineage.end_to_end([part.lineage(to_sources) for part in parts])
        return found.picked(None, NO_ROWS)

    def with_children(self, children: Sequence[View]) -> View:
        """Return the same dataset around others, which may have fewer rows."""
        raise NotImplementedError

    def restricting_joins(
        self: View, is_kept: np.ndarray | None, is_too_long: LengthTest | None
    ) -> View:
        """Return the same rows, whose joins take only kept rows, within a length."""
        return self

    def in_fixed_order(self: View) -> View:
        """Return the same rows without a ``ShuffledDataset``'s order."""
        return self

    # Noticing that the data has changed.

    def checksum(self, epoch: int) -> str:
        """Return a cheap hash of a sample of the data."""
        if self.children:
            return f"{key_of(*(child.checksum(epoch) for child in self.children)):x}"
        rows = evenly(len(self), 4 if self.supports_fetch_outside_dataloader else 0)
        with seeded(0):
            samples = self.fetch(rows, epoch) if len(rows) else []
        # Decoded audio may differ in its last bit between machines.
        return f"{len(self)}:{digest(samples, floats=False)}"

    def samples_key(self) -> str | None:
        """Return a cache key that changes whenever a sample would, if it has one."""
        return None

    def file_hashes(self) -> list[str]:
        """Return the hashes of its files of text, which the cache has worked out."""
        return [found for part in self.below for found in part.file_hashes()]

    def check_files(self, start_method: str | None = None) -> None:
        """Raise if a file that the rows are read from has been written over."""
        if self.file_watch is not None:
            self.file_watch.check(start_method)
        for child in self.children:
            child.check_files(start_method)

    def replays(self, epoch: int) -> list[str]:
        """Return a hash of the rows that each stream inside gave in ``epoch``."""
        return [found for child in self.children for found in child.replays(epoch)]
