"""Base classes for datasets that take their rows from other datasets."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from fairseq_ext.core.lengths import BLOCK_ROWS, Lengths, blocks, counted, join_lengths
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.corpus.contract import Collator, Drop, derived, derived_names
from fairseq_ext.corpus.foreign.layouts import CorpusCollators, common_collator
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.rows import Samples, concatenate, take

#: A list of (child, its rows), and the permutation that puts those rows, once joined,
#: back in the order asked for. The permutation is None if they are in order already.
Parts = tuple[list[tuple[int, np.ndarray]], np.ndarray | None]
SomeWrapper = TypeVar("SomeWrapper", bound="Wrapper")


class Wrapper(DatasetView, ABC):
    """Rows chosen from ``children``, by ``__len__``, ``route`` and ``with_children``.

    Samples, lengths, corpora, prefetching and collation are derived from ``route``.
    Rows that it never reaches are counted as dropped, under the name of the class.
    Several children make a mix, of corpora called "0", "1" and so on.
    """

    #: The first child.
    inner: DatasetView
    own_traits = Traits()
    #: Whether a filter or the length limit may be applied to the children instead.
    #: If None, that is so for a wrapper over a mix that leaves out no row.
    commutes: bool | None = None

    def __init__(self, *children: Any) -> None:
        # The adapter's module defines subclasses, so it cannot be imported at the top.
        from fairseq_ext.corpus.foreign.adapter import inner_view

        self._adopt([inner_view(child) for child in children])
        if any(child.traits.unsized for child in self.children):
            raise TypeError(
                "rows cannot be chosen or shuffled where the size is unknown. Give the "
                "dataset an epoch_size, or use BatchLoader's slice or shuffle_buffer"
            )

    def _adopt(self, children: Sequence[DatasetView]) -> None:
        """Set the children, and forget all that was derived from earlier ones."""
        self.children, self.inner = tuple(children), children[0]
        for name in derived_names(type(self)):
            self.__dict__.pop(name, None)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def route(self, indices: np.ndarray, epoch: int) -> tuple[Any, np.ndarray]:
        """Return each row's child (one number, or an array), and its row there."""

    @abstractmethod
    def with_children(self, children: Sequence[DatasetView]) -> DatasetView:
        """Return the same wrapper around other datasets, which may have fewer rows."""

    def copy_with(self: SomeWrapper, children: Sequence[DatasetView]) -> SomeWrapper:
        """A ``with_children`` for wrappers whose attributes suit any children."""
        other = copy.copy(self)
        other.__dict__.pop("varies_by_epoch", None)
        other._adopt(children)
        return other

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        """Return ``route`` grouped by child, so that each child is called once."""
        child, rows = self.route(indices, epoch)
        rows = np.asarray(rows, np.int64)
        if rows.shape != indices.shape or rows.min(initial=0) < 0:
            raise ValueError(
                f"{type(self).__name__}.route must give one row, of 0 or more, per "
                f"index, but gave {rows[:9].tolist()} for {indices[:9].tolist()}"
            )
        if not np.ndim(child) or not len(rows):
            return [(int(child) if len(rows) else 0, rows)], None
        order = np.argsort(child, kind="stable")
        numbers, starts = np.unique(np.asarray(child)[order], return_index=True)
        groups = zip(numbers.tolist(), np.split(rows[order], starts[1:]), strict=True)
        return list(groups), order.argsort()

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        return self.parts(indices, epoch)[0]

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        parts, back = self.parts(indices, epoch)
        fetched = [self.children[number].fetch(rows, epoch) for number, rows in parts]
        samples = concatenate(fetched)
        samples = samples if back is None else take(samples, back)
        return self.renumbered(samples, indices, epoch)

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        parts, back = self.parts(indices, epoch)
        return _joined([self.children[n].lengths(r, epoch) for n, r in parts], back)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        parts, back = self.parts(indices, 1)
        return _joined([self.children[n].max_lengths(r) for n, r in parts], back)

    @property
    def names(self) -> Sequence[str]:
        """The names of its children, if it mixes them."""
        count = len(self.children)
        return [str(number) for number in range(count)] if count > 1 else ()

    @derived
    def mixed(self) -> dict[str, DatasetView]:
        if not self.names:
            return self.inner.mixed
        found: dict[str, DatasetView] = {}
        for name, child in zip(self.names, self.children, strict=True):
            for path, corpus in (child.mixed or {"": child}).items():
                if (path := f"{name}/{path}".strip("/")) in found:
                    raise ValueError(
                        f"two corpora are both called {path!r}. Rename one"
                    )
                found[path] = corpus
        return found

    @derived
    def _first_corpora(self) -> np.ndarray:
        """For each child, the position of its first corpus in ``corpus_names``."""
        if not self.names:
            return np.zeros(len(self.children), np.int64)
        return offsets_of([len(child.corpora) for child in self.children])[:-1]

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if not self.mixed:
            return super().corpus_of(indices, epoch)
        parts, back = self.parts(indices, epoch)
        found = [
            self.children[n].corpus_of(r, epoch) + self._first_corpora[n]
            for n, r in parts
        ]
        return np.concatenate(found)[slice(None) if back is None else back]

    def locate(self, index: int, epoch: int) -> str:
        [(number, rows)], _ = self.parts(np.array([index]), epoch)
        place = self.children[number].locate(int(rows[0]), epoch)
        name = self.names[number] if self.names else ""
        return f"corpus {name!r}, {place}" if name else place

    def attr(self, attr: str, index: int) -> Any:
        """Return an attribute of the dataset that holds a row, as fairseq's do."""
        view: DatasetView = self
        rows = self._checked([index])
        while isinstance(view, Wrapper):
            [(number, rows)], _ = view.parts(rows, self.epoch)
            view = view.children[number]
        return getattr(getattr(view, "dataset", view), attr, None)

    @property
    def drop_reason(self) -> str | None:  # type: ignore[override]
        return type(self).__name__

    def left_out(self, epoch: int) -> list[np.ndarray]:
        """Return the rows of each child that ``route`` does not reach."""
        unused = [np.ones(len(child), bool) for child in self.children]
        for indices in blocks(0, len(self)):
            for number, rows in self.parts(indices, epoch)[0]:
                unused[number][rows] = False
        return [np.flatnonzero(marks) for marks in unused]

    @derived
    def _counted_drops(self) -> dict[int, list[tuple[int, Drop]]]:
        """The result of ``_own_drops``, for the latest epoch that was asked for."""
        return {}

    def _own_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        """Count, by corpus, the rows that this wrapper itself leaves out."""
        row_counts, token_counts = np.zeros((2, len(self.corpora)), np.int64)
        for child, first, left_out in zip(
            self.children, self._first_corpora, self.left_out(epoch), strict=True
        ):
            for start in range(0, len(left_out), BLOCK_ROWS):
                rows = left_out[start : start + BLOCK_ROWS]
                if child.traits.rows_vary:
                    lengths = child.lengths(rows, epoch)
                else:
                    lengths = child.max_lengths(rows)
                corpora = child.corpus_of(rows, epoch) + first
                np.add.at(row_counts, corpora, 1)
                np.add.at(token_counts, corpora, counted(lengths))
        reason = str(self.drop_reason)
        return [
            (corpus, Drop(reason, int(row_counts[corpus]), int(token_counts[corpus])))
            for corpus in np.flatnonzero(row_counts).tolist()
        ]

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        key = epoch if self.traits.rows_vary else 1
        if key not in self._counted_drops:
            self._counted_drops = {
                key: self._own_drops(key) if self.drop_reason else []
            }
        below = [
            (int(first) + corpus, drop)
            for first, child in zip(self._first_corpora, self.children, strict=True)
            for corpus, drop in child.corpus_drops(epoch)
        ]
        return below + self._counted_drops[key]

    def drops(self, epoch: int) -> list[Drop]:
        return [drop for _, drop in self.corpus_drops(epoch)]

    @derived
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


class RowWise(Wrapper):
    """The rows of ``inner`` at the same indices, each changed by ``rewrite`` alone."""

    commutes = False
    drop_reason = None
    with_children = Wrapper.copy_with

    def __init__(self, inner: DatasetView) -> None:
        self._adopt([inner])

    def __len__(self) -> int:
        return len(self.inner)

    def route(self, indices: np.ndarray, epoch: int) -> tuple[int, np.ndarray]:
        return 0, indices

    def rewrite(self, samples: Samples, indices: np.ndarray, epoch: int) -> Samples:
        return samples

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return self.rewrite(self.inner.fetch(indices, epoch), indices, epoch)

    # These two skip `route`, whose cost would be paid for every batch.

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return self.inner.lengths(indices, epoch)

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self.inner.corpus_of(indices, epoch)

    def on_corpus(self, corpus: DatasetView, number: int) -> DatasetView:
        """Return this wrapper around one corpus, when it is moved below a mix.

        ``number`` counts the corpora, so that each can be given its own noise.
        """
        return self.with_children([corpus])
