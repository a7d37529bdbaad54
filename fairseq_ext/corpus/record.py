"""The record of a corpus. Every operation returns a new one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np

from fairseq_ext.cache.file_digests import file_digest
from fairseq_ext.cache.fingerprint import joint_key
from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths, blocks, longest
from fairseq_ext.corpus.contract import Drop, LengthTest
from fairseq_ext.corpus.lineage import Lineage
from fairseq_ext.corpus.routed import Parts, Routed
from fairseq_ext.corpus.rows import Choice, Without
from fairseq_ext.corpus.sources.raw_text import RawText
from fairseq_ext.corpus.steps import Step, Transform
from fairseq_ext.corpus.traits import MixKind, Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView, Ticket, positions_of
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Samples


class Corpus(Routed):
    """Rows chosen from a source, and the maps that they go through.

    Args:
        source: Any dataset: files, a zip of fields, a stream, a mix, a user's own.
        rows: Its slices and filters, each a choice among the rows that were left.
        steps: Its maps, in order. They only ever see the rows that are left.
        unread: The rows that were dropped before the source was made.
    """

    row_methods = ("__len__", "fetch", "lengths")

    def __init__(
        self,
        source: DatasetView,
        rows: tuple[Choice, ...] = (),
        steps: tuple[Step, ...] = (),
        unread: tuple[Drop, ...] = (),
    ) -> None:
        self.source, self.rows, self.steps, self.unread = source, rows, steps, unread
        self.children = (source,)
        self.own_traits = steps[-1].traits if steps else source.traits
        self.mix_kind = MixKind.PASSES if rows else source.mix_kind
        self.keeps_indices = not rows

    @property
    def own_record(self) -> Corpus:  # type: ignore[override]
        """The plain record: itself, but for the public classes."""
        return self

    # Operations.

    def _with(
        self,
        source: DatasetView | None = None,
        rows: tuple[Choice, ...] | None = None,
        steps: tuple[Step, ...] | None = None,
    ) -> Corpus:
        other = Corpus(
            self.source if source is None else source,
            self.rows if rows is None else rows,
            self.steps if steps is None else steps,
            self.unread,
        )
        other.shuffle = self.shuffle
        return other

    def narrowed(self, choice: Choice) -> Corpus:
        """Return the corpus with only the chosen rows. No join takes another."""
        corpus = self
        if self.traits.has_joins and not self.traits.rows_vary:
            is_kept = _marked(choice, np.ones(choice.size, bool), len(self))
            corpus = self.restricting_joins(is_kept, None)
        return corpus._with(rows=(*self.rows, choice))

    def without(self, dropped: np.ndarray, reason: str) -> Corpus:
        """Return the corpus less some rows, ascending, which count under ``reason``."""
        if not len(dropped):
            return self
        return self.narrowed(Without(self.each_row_alone(), dropped, reason))

    def each_row_alone(self) -> Corpus:
        """Return the same rows with none joined, to judge or count each by itself."""
        return self.restricting_joins(None, _every_row)

    def mapped(self, transform: Transform) -> Corpus:
        """Return the corpus with one more step."""
        corpus = self.own_record
        if transform.would_cut is not None:
            corpus = corpus.restricting_joins(None, transform.would_cut)
        step = transform.step(corpus, len(self.rows), 0)
        mapped = corpus._with(steps=(*corpus.steps, step))
        # Shares must count the new lengths, and a join must end with its corpus.
        has_shares = self.mix_kind != MixKind.PASSES
        if not (transform.joins_rows or (transform.changes_lengths and has_shares)):
            return mapped

        def checked(corpus: Corpus) -> Corpus:
            transform.check_corpus(corpus.steps[-1].before)
            return corpus

        return mapped.each_corpus(checked)

    def each_corpus(self, change: Callable[[Corpus], Corpus]) -> Corpus:
        """Change this corpus or, if its source is a whole mix, each corpus of that.

        The mix's own steps become steps of each corpus first, for ``change`` to see.
        """
        if self.rows or not self.source.passes_steps_down:
            return change(self.own_record)
        numbers = itertools.count()
        is_noisy = any(step.transform.seed is not None for step in self.steps)
        done: dict[Corpus, Corpus] = {}

        def with_steps(corpus: Corpus) -> Corpus:
            # A corpus that is listed many times stays one, unless each needs noise.
            if corpus not in done or is_noisy:
                done[corpus] = change(corpus._followed_by(self.steps, next(numbers)))
            return done[corpus]

        before = list(map(record_of, self.source.children))
        after = [corpus.each_corpus(with_steps) for corpus in before]
        if after == before:
            return self.own_record
        return self._with(self.source.with_children(after), steps=())

    def by_corpus(self) -> Corpus:
        """Return the same rows, with a whole mix's steps handed to its corpora."""
        return (
            self.each_corpus(lambda corpus: corpus) if self.steps else self.own_record
        )

    def _followed_by(self, steps: Sequence[Step], number: int = 0) -> Corpus:
        corpus = self
        for step in steps:
            moved = step.moved(corpus, len(corpus.rows), number)
            corpus = corpus._with(steps=(*corpus.steps, moved))
        return corpus

    def rebuilt(
        self,
        source: DatasetView | None = None,
        *,
        depth: int | None = None,
        keeps: Callable[[Step], bool] = bool,
    ) -> Corpus:
        """Return the corpus made again, with new steps in place of its own.

        Args:
            source: Another source, whose rows are numbered as the old one's.
            depth: Leaves out all but the first so many choices of rows.
            keeps: Says which steps stay.
        """
        rows, corpus = self.rows[:depth], self._with(source, (), ())
        for step in filter(keeps, self.steps):
            corpus = corpus._with(rows=rows[: step.depth])._followed_by([step])
        return corpus._with(rows=rows)

    def with_record(self, record: Corpus) -> Corpus:
        """Return a dataset of the same class, which has other rows."""
        return record

    def with_children(self, children: Sequence[DatasetView]) -> Corpus:
        return self.with_record(self.rebuilt(children[0]))

    def unfiltered(self) -> tuple[Corpus, np.ndarray | None]:
        """Return the corpus without its last filters, and the rows that they keep."""
        depth = len(self.rows)
        while depth and self.rows[depth - 1].reason:
            depth -= 1
        if depth == len(self.rows):
            return self, None
        return self.rebuilt(depth=depth), self.traced(np.arange(len(self)))[depth]

    def restricting_joins(
        self, is_kept: np.ndarray | None, is_too_long: LengthTest | None
    ) -> Corpus:
        if not self.traits.has_joins:
            return self.own_record
        # The marks and the test are of the final rows. Carry both back to the source.
        marks, tests = [is_kept], [is_too_long]
        sizes = [len(self.source), *(choice.size for choice in self.rows)]
        for choice, size in zip(self.rows[::-1], sizes[-2::-1], strict=True):
            marks.insert(
                0, None if marks[0] is None else _marked(choice, marks[0], size)
            )
        for step in reversed(self.steps):
            tests.insert(0, tests[0] and partial(_after, step.transform, tests[0]))
        corpus = self.rebuilt(self.source.restricting_joins(marks[0], tests[0]))
        for step, test in zip(corpus.steps, tests[1:], strict=True):
            step.restrict(marks[step.depth], test)
        return corpus

    def in_fixed_order(self) -> DatasetView:
        if self.rows or self.steps:
            return self
        source = self.source.in_fixed_order()
        # Below a shuffle there may be a mix with steps, which can now be flattened.
        return self if source is self.source else record_of(source).by_corpus()

    # Reading.

    def __len__(self) -> int:
        return self.rows[-1].size if self.rows else len(self.source)

    def traced(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return some rows' numbers in the source, and after each choice of rows."""
        numbers = [indices]
        for choice in reversed(self.rows):
            numbers.insert(0, choice.take(numbers[0]))
        return numbers

    def source_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.traced(indices)[0]

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        return [(0, self.source_rows(indices))], None

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self.source.corpus_of(self.source_rows(indices), epoch)

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        numbers = self.traced(indices)
        samples = self.source.fetch_uses(numbers[0], uses)
        return self.through_steps(samples, numbers, uses)

    def through_steps(
        self, samples: Samples, numbers: list[np.ndarray], uses: Uses
    ) -> Samples:
        """Map samples of the source. ``numbers`` are from ``traced``."""
        depth = 0
        for step in self.steps:
            if step.depth > depth:  # A map sees the id that its row had by then.
                depth = step.depth
                samples = step.before.renumbered(samples, numbers[depth], uses.epoch)
            samples = step.apply(samples, numbers[depth], uses)
        if depth < len(self.rows):
            return self.renumbered(samples, numbers[-1], uses.epoch)
        return samples

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        numbers = self.traced(indices)
        if not self.steps:
            return self.source.lengths_of_uses(numbers[0], uses)
        return self.steps[-1].lengths(numbers[self.steps[-1].depth], uses)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        numbers = self.traced(indices)
        if not self.steps:
            return self.source.max_lengths(numbers[0])
        return self.steps[-1].max_lengths(numbers[self.steps[-1].depth])

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        numbers = self.traced(indices)
        if not self.steps:
            return self.source.places(numbers[0], uses)
        return self.steps[-1].places(numbers[self.steps[-1].depth], uses)

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        numbers = self.traced(indices)
        if not self.steps:
            return [(0, numbers[0])]
        last = self.steps[-1]
        return last.before.needs(last.needs(numbers[last.depth]), epoch)

    def token_files(self) -> dict[str, TokenFiles] | None:
        return None if self.rows or self.steps else self.source.token_files()

    def raw_texts(self) -> Mapping[str, RawText | None]:
        texts = self.source.raw_texts()
        return dict.fromkeys(texts) if self.rows or self.steps else texts

    def tickets(self, epoch: int) -> Iterator[Ticket]:
        if self.traits.unsized:
            return self.source.tickets(epoch)
        return super().tickets(epoch)

    def fetch_tickets(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        if not self.traits.unsized:
            return super().fetch_tickets(tickets, epoch)
        samples = self.source.fetch_tickets(tickets, epoch)
        return self.through_steps(samples, [positions_of(tickets)], Uses(epoch))

    # What it is like.

    @cached_property
    def traits(self) -> Traits:
        # A step may have replaced the source's ids, so that flag is not inherited.
        return super().traits._replace(own_ids=self.own_traits.own_ids)

    @cached_property
    def collator(self) -> Collator | None:
        given = (step.transform.collator for step in reversed(self.steps))
        return next(filter(None, given), None) or self.source.collator

    @cached_property
    def budgets(self) -> list[int | None]:
        given = (step.transform.max_tokens for step in self.steps)
        own = next(filter(None, given), None)
        return [budget or own for budget in self.source.budgets]

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        return [
            *((0, drop) for drop in self.unread),
            *self.source.corpus_drops(epoch),
            *(count for choice in self.rows for count in choice.counts),
        ]

    def filters_applied(self) -> frozenset[object]:
        return self.source.filters_applied() | {c for c in self.rows if c.reason}

    def lineage(self, to_sources: bool) -> Lineage:  # type: ignore[override]
        found = self.source.lineage(to_sources)
        is_traced = to_sources or bool(self.source.filters_applied())
        for choice in self.rows:
            is_traced |= choice.reason is not None
            if is_traced:
                rows = choice.take_all()
                found = found.picked(rows, choice.dropped())
            else:
                found = Lineage.whole(choice.size)
        return found

    def samples_key(self) -> str | None:
        if self.traits.samples_vary or self.traits.has_joins:
            return None
        if (source := self.source.samples_key()) is None:
            return None
        layout = [c.rows_key for c in self.rows], [step.depth for step in self.steps]
        return joint_key(layout, source, *(s.transform.code_key() for s in self.steps))

    def file_hashes(self) -> list[str]:
        # Another file of lines to exclude, or of columns, may leave as many rows.
        by_file = (c for c in self.rows if c.reason in ("exclude", "where"))
        of_steps = (file for step in self.steps for file in step.transform.files())
        return [
            *super().file_hashes(),
            *(choice.rows_key for choice in by_file),
            *map(file_digest, of_steps),
        ]

    def checksum(self, epoch: int) -> str:
        value = self.source.checksum(epoch)
        for _ in range(len(self.rows) + len(self.steps) + bool(self.unread)):
            value = f"{key_of(value):x}"
        return value


def record_of(dataset: DatasetView) -> Corpus:
    """Return a dataset's own record, or a new one that has it as its source."""
    own = dataset.own_record
    return Corpus(dataset) if own is None else cast(Corpus, own)


def _marked(choice: Choice, is_kept: np.ndarray, size: int) -> np.ndarray:
    """Mark, among the ``size`` rows before a choice, those that are kept after it."""
    marks = np.zeros(size, bool)
    for indices in blocks(0, choice.size):
        marks[choice.take(indices[is_kept[indices]])] = True
    return marks


def _every_row(lengths: Lengths) -> np.ndarray:
    return np.ones(len(longest(lengths)), bool)


def _after(
    transform: Transform, test: LengthTest, before: Lengths
) -> np.ndarray | None:
    return test(transform.max_lengths(before))
