"""The dataset behind ``ConcatDataset`` and ``MixedDataset``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths, join_lengths
from fairseq_ext.core.quotas import Branch, Leaf
from fairseq_ext.core.rules import Ratios, Weights
from fairseq_ext.datasets.foreign.layouts import common_collator
from fairseq_ext.datasets.mixing.windows import Windows
from fairseq_ext.datasets.view import Collator, DatasetView
from fairseq_ext.samples.rows import Samples, concatenate, take, with_ids

_Pieces = list[tuple[DatasetView, np.ndarray]]


class Mix(DatasetView):
    """Members mixed by a rule. Inner mixes dissolve into their corpora."""

    def __init__(
        self, members: Sequence[DatasetView], rule: Ratios | Weights, seed: int
    ) -> None:
        self._rule, self._seed = rule, seed
        given = [member.push(lambda corpus: corpus) for member in members]
        # A window is only fair over rows that stay where they are.
        self._members = [member.unshuffled() for member in given]
        self._tree = self._branch(itertools.count())
        if self._tree.is_plain and any(
            a is not b for a, b in zip(given, self._members, strict=True)
        ):
            self._members = given
            self._tree = self._branch(itertools.count())
        names, self._leaves, keys = zip(*self._named_leaves(), strict=True)
        self._corpora = dict(zip(names, self._leaves, strict=True))
        if len(self._corpora) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"two corpora are both called {repeated!r}. Rename one")
        self._windows = Windows(self._tree, self._leaves, keys)
        self.rows_vary = not self._tree.is_plain or any(
            leaf.rows_vary for leaf in self._leaves
        )

    def _branch(self, numbers: Iterator[int]) -> Branch:
        children = [
            m._branch(numbers) if isinstance(m, Mix) else Leaf(next(numbers), len(m))
            for m in self._members
        ]
        return Branch(self._rule, children)

    def _named_leaves(self) -> Iterator[tuple[str, DatasetView, int]]:
        for name, member in zip(self._rule.names, self._members, strict=True):
            if isinstance(member, Mix):
                for path, leaf, key in member._named_leaves():
                    yield (
                        f"{name}/{path}".strip("/"),
                        leaf,
                        key_of(self._seed, name, key),
                    )
            else:
                yield name, member, key_of(self._seed, name)

    def _with(self, members: list[DatasetView]) -> Mix:
        same = all(a is b for a, b in zip(members, self._members, strict=True))
        return self if same else Mix(members, self._rule, self._seed)

    def push(self, wrap: Callable[[DatasetView], DatasetView]) -> DatasetView:
        return self._with([member.push(wrap) for member in self._members])

    def unshuffled(self) -> DatasetView:
        return self._with([member.unshuffled() for member in self._members])

    def __len__(self) -> int:
        return self._tree.rows

    def _route(
        self, indices: np.ndarray, epoch: int
    ) -> tuple[_Pieces, np.ndarray | None]:
        """Return each corpus's rows, and how to put them back in the order asked."""
        if not len(indices):
            return [(self._leaves[0], indices)], None
        back = None
        if (indices[1:] < indices[:-1]).any():
            order = indices.argsort()
            indices, back = indices[order], np.empty_like(order)
            back[order] = np.arange(len(order))
        layout = self._windows.layout(epoch)
        cuts = indices.searchsorted(layout.bounds)
        return [
            (
                self._leaves[layout.corpora[run]],
                self._windows.rows(layout, run, indices[cuts[run] : cuts[run + 1]]),
            )
            for run in (cuts[1:] > cuts[:-1]).nonzero()[0].tolist()
        ], back

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        pieces, back = self._route(indices, epoch)
        samples = concatenate([corpus.fetch(rows, epoch) for corpus, rows in pieces])
        if back is not None:
            samples = take(samples, back)
        return with_ids(samples, indices) if self.numbered else samples

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        pieces, back = self._route(indices, epoch)
        return _joined([corpus.lengths(rows, epoch) for corpus, rows in pieces], back)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        pieces, back = self._route(indices, 1)
        return _joined([corpus.max_lengths(rows) for corpus, rows in pieces], back)

    def prefetch_rows(self, indices: np.ndarray, epoch: int) -> None:
        # One call for each corpus, even one listed twice: a second undoes the first.
        wanted: dict[Any, _Pieces] = {}
        for corpus, rows in self._route(indices, epoch)[0]:
            if corpus.supports_prefetch and len(rows):
                wanted.setdefault(corpus, []).append((corpus, rows))
        for corpus, pieces in wanted.items():
            corpus.prefetch_rows(np.concatenate([rows for _, rows in pieces]), epoch)

    def _source(self, index: int, epoch: int) -> tuple[DatasetView, int]:
        [(corpus, rows)], _ = self._route(np.array([index]), epoch)
        return corpus, int(rows[0])

    def locate(self, index: int, epoch: int) -> str:
        corpus, row = self._source(index, epoch)
        name = self.corpus_names[self.corpus_of(np.array([index]), epoch)[0]]
        return f"corpus {name!r}, {corpus.locate(row, epoch)}"

    def inner_attr(self, attr: str, index: int, epoch: int) -> Any:
        corpus, row = self._source(index, epoch)
        return corpus.inner_attr(attr, row, epoch)

    def get_batch_shapes(self) -> Any:
        shapes = [leaf.get_batch_shapes() for leaf in self._leaves]
        if any(found is None for found in shapes):
            return None
        return sorted({s for found in shapes for s in found}, key=lambda s: s[1])

    @cached_property
    def collator(self) -> Collator | None:
        return common_collator({n: c.collator for n, c in self._corpora.items()})

    @property
    def children(self) -> Sequence[DatasetView]:
        return self._leaves

    @property
    def corpora(self) -> dict[str, DatasetView]:
        return self._corpora

    def runs(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        return self._windows.layout(epoch)[:2]

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        corpora, bounds = self.runs(epoch)
        return corpora.take(bounds[1:].searchsorted(indices, "right"), mode="clip")

    @property
    def stages(self) -> list[int]:
        return self._tree.stages

    @property
    def mixing(self) -> str:
        if self._tree.has_weights:
            return "weights"
        return "passes" if self._tree.is_plain else "ratios"


def _joined(parts: list[Lengths], back: np.ndarray | None) -> Lengths:
    lengths = join_lengths(parts)
    return lengths if back is None else {f: c[back] for f, c in lengths.items()}
