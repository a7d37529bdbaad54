"""The base of the datasets that take their rows from other datasets."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import BLOCK_ROWS, Lengths, blocks, counted, join_lengths
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.corpus.contract import Drop, LengthTest
from fairseq_ext.corpus.foreign.layouts import CorpusCollators, common_collator
from fairseq_ext.corpus.lineage import NO_ROWS, Lineage
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import ByUse, DatasetView
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Samples, concatenate, take

#: A list of (child, its rows), and the permutation that puts those rows, once joined,
#: back in the order asked for. The permutation is None if they are in order already.
Parts = tuple[list[tuple[int, np.ndarray]], np.ndarray | None]
UsedParts = tuple[list[tuple[int, np.ndarray, Uses]], np.ndarray | None]


class Routed(ByUse, ABC):
    """Rows of ``children``. All else is derived from ``__len__`` and ``parts``."""

    own_traits = Traits()
    row_methods: tuple[str, ...] = ("fetch", "lengths")
    #: The names of its children, if it mixes them.
    names: Sequence[str] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        """Return the rows behind ``indices``, grouped to call each child once."""

    def parts_of_uses(self, indices: np.ndarray, uses: Uses) -> UsedParts:
        parts, back = self.parts(indices, uses.epoch)
        if not self.traits.varies_by_use or uses.are_usual:
            return [(number, rows, Uses(uses.epoch)) for number, rows in parts], back
        order = np.arange(len(indices)) if back is None else back.argsort()
        places = np.split(order, offsets_of([len(rows) for _, rows in parts])[1:-1])
        pairs = zip(parts, places, strict=True)
        return [(number, rows, uses.take(at)) for (number, rows), at in pairs], back

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        return self.parts(indices, epoch)[0]

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        parts, back = self.parts_of_uses(indices, uses)
        samples = concatenate([self.children[n].fetch_uses(r, u) for n, r, u in parts])
        samples = samples if back is None else take(samples, back)
        return self.renumbered(samples, indices, uses.epoch)

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        parts, back = self.parts_of_uses(indices, uses)
        found = [self.children[n].lengths_of_uses(r, u) for n, r, u in parts]
        return _joined(found, back)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        parts, back = self.parts(indices, 1)
        return _joined([self.children[n].max_lengths(r) for n, r in parts], back)

    @cached_property
    def mixed(self) -> dict[str, DatasetView]:
        if not self.names:
            return self.children[0].mixed
        found: dict[str, DatasetView] = {}
        for name, child in zip(self.names, self.children, strict=True):
            for path, corpus in (child.mixed or {"": child}).items():
                if (path := f"{name}/{path}".strip("/")) in found:
                    raise ValueError(
                        f"two corpora are both called {path!r}. Rename one"
                    )
                found[path] = corpus
        return found

    @cached_property
    def first_corpora(self) -> np.ndarray:
        """For each child, the position of its first corpus in ``corpus_names``."""
        if not self.names:
            return np.zeros(len(self.children), np.int64)
        return offsets_of([len(child.corpora) for child in self.children])[:-1]

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if not self.mixed:
            return super().corpus_of(indices, epoch)
        parts, back = self.parts(indices, epoch)
        found = [
            self.children[n].corpus_of(r, epoch) + self.first_corpora[n]
            for n, r in parts
        ]
        return np.concatenate(found)[slice(None) if back is None else back]

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        parts, back = self.parts_of_uses(indices, uses)
        found = Places.end_to_end([self.children[n].places(r, u) for n, r, u in parts])
        return found if back is None else found.take(back)

    def locate(self, index: int, epoch: int) -> str:
        [(number, rows)], _ = self.parts(np.array([index]), epoch)
        place = self.children[number].locate(int(rows[0]), epoch)
        name = self.names[number] if self.names else ""
        return f"corpus {name!r}, {place}" if name else place

    def attr(self, attr: str, index: int) -> Any:
        """Return an attribute of the dataset that holds a row, as fairseq's do."""
        [(number, rows)], _ = self.parts(self._checked([index]), self.epoch)
        return self.children[number].attr(attr, int(rows[0]))

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        return [
            (int(first) + corpus, drop)
            for first, child in zip(self.first_corpora, self.children, strict=True)
            for corpus, drop in child.corpus_drops(epoch)
        ]

    def drops(self, epoch: int) -> list[Drop]:
        return [drop for _, drop in self.corpus_drops(epoch)]

    def reached(self, is_kept: np.ndarray, epoch: int) -> list[np.ndarray]:
        """Mark, in each child, the rows that the marked rows come from."""
        marks = [np.zeros(len(child), bool) for child in self.children]
        for indices in blocks(0, len(self)):
            for number, rows in self.needs(indices[is_kept[indices]], epoch):
                marks[number][rows] = True
        return marks

    def lineage(self, to_sources: bool, dropped: np.ndarray = NO_ROWS) -> Lineage:
        """``dropped`` are rows of the children, numbered one after another."""
        if not (to_sources or self.filters_applied()):
            return Lineage.whole(len(self))
        found = Lineage.end_to_end([c.lineage(to_sources) for c in self.children])
        if self.traits.rows_vary:
            return found.picked(None, dropped)
        parts, back = self.parts(np.arange(len(self)), 1)
        starts = offsets_of([len(child) for child in self.children])
        rows = np.concatenate([rows + starts[number] for number, rows in parts])
        return found.picked(rows if back is None else rows[back], dropped)

    def restricting_joins(
        self, is_kept: np.ndarray | None, is_too_long: LengthTest | None
    ) -> DatasetView:
        if not self.traits.has_joins:
            return self
        marks: Sequence[np.ndarray | None] = [None] * len(self.children)
        if is_kept is not None:
            marks = self.reached(is_kept, 1)
        pairs = zip(self.children, marks, strict=True)
        return self.with_children(
            [child.restricting_joins(own, is_too_long) for child, own in pairs]
        )

    @cached_property
    def collator(self) -> Collator | None:
        collators = [child.collator for child in self.children]
        named = dict(zip(self.names or [""], collators, strict=False))
        if not self.traits.one_corpus or len(set(map(id, collators))) == 1:
            return common_collator(named)
        if None in collators:  # Such a corpus borrows the others', if they agree.
            with contextlib.suppress(ValueError):
                return common_collator(named)
        return CorpusCollators(collators, [len(c.corpora) for c in self.children])

    def get_batch_shapes(self) -> Any:
        shapes = [child.get_batch_shapes() for child in self.children]
        if any(found is None for found in shapes):
            return None
        return sorted({s for found in shapes for s in found}, key=lambda s: s[1])


def _joined(parts: list[Lengths], back: np.ndarray | None) -> Lengths:
    lengths = join_lengths(parts)
    return lengths if back is None else {f: c[back] for f, c in lengths.items()}


def count_dropped(
    dataset: DatasetView, dropped: np.ndarray, reason: str, epoch: int
) -> list[tuple[int, Drop]]:
    """Count some rows of a dataset and their tokens, by corpus."""
    counts, tokens = np.zeros((2, len(dataset.corpora)), np.int64)
    for start in range(0, len(dropped), BLOCK_ROWS):
        rows = dropped[start : start + BLOCK_ROWS]
        if dataset.traits.rows_vary:
            lengths = dataset.lengths(rows, epoch)
        else:
            lengths = dataset.max_lengths(rows)
        corpora = dataset.corpus_of(rows, epoch)
        np.add.at(counts, corpora, 1)
        np.add.at(tokens, corpora, counted(lengths))
    return [
        (corpus, Drop(reason, int(counts[corpus]), int(tokens[corpus])))
        for corpus in np.flatnonzero(counts).tolist()
    ]


class SameRows(Routed):
    """The rows of ``inner`` at the same indices, for a subclass to read otherwise."""

    keeps_indices = True

    def __init__(self, inner: DatasetView) -> None:
        self.children, self.inner = (inner,), inner

    def __len__(self) -> int:
        return len(self.inner)

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        return [(0, indices)], None

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        return self.inner.fetch_uses(indices, uses)

    def with_children(self, children: Sequence[DatasetView]) -> DatasetView:
        other = self.fresh_copy()
        SameRows.__init__(other, children[0])
        return other
