"""The dataset behind ``ConcatDataset`` and ``MixedDataset``."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.quotas import Branch, Leaf
from fairseq_ext.core.rules import Ratios, Weights
from fairseq_ext.corpus.routed import Parts, Wrapper
from fairseq_ext.corpus.traits import NEW_ROWS, Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.mixing.direct import DirectReads
from fairseq_ext.datasets.shuffled import Shuffle
from fairseq_ext.datasets.walks import push, rebuilt
from fairseq_ext.mix.windows import Windows
from fairseq_ext.samples.rows import Samples, with_ids


class Mix(Wrapper):
    """Members mixed by a rule.

    Nested mixes are flattened: ``children`` are the corpora at any depth, ``names``
    are their paths, and ``quota_tree`` keeps the nesting.
    """

    commutes = True
    drop_reason = None
    names: Sequence[str] = ()
    quota_tree: Branch
    #: An epoch, and its fast path if the corpora allow one.
    _direct_reads: tuple[int, DirectReads | None] = 0, None

    def __init__(
        self,
        members: Sequence[DatasetView],
        rule: Ratios | Weights,
        seed: int,
        one_corpus: bool = False,
    ) -> None:
        self._rule, self._seed = rule, seed
        # Move each member's wrappers down to its corpora, to expose its inner mix.
        given = [push(member, lambda corpus: corpus) for member in members]
        # A partial pass uses rows evenly only if they keep their indices from epoch
        # to epoch, so shuffles are removed unless every pass is whole.
        self._members = [_unshuffled(member) for member in given]
        if self._branch(itertools.count()).is_plain:
            self._members = given
        self.quota_tree = tree = self._branch(itertools.count())
        self.names, corpora, keys = zip(*self._named_corpora(), strict=True)
        self._adopt(corpora)
        self._is_flat = len(self.mixed) == len(corpora)
        self.windows = Windows(tree, corpora, keys)
        self.own_traits = (Traits() if tree.is_plain else NEW_ROWS) | Traits(
            one_corpus=one_corpus or any(m.traits.one_corpus for m in members),
            steered=len(tree.updates) > 1 or any(tree.adapting()),
        )

    def whole(self) -> "Mix":
        """Return one pass over each corpus: a mix in which every row has one index."""
        rule = Ratios.of(self.names, 1)
        return Mix(self.children, rule, self._seed, self.own_traits.one_corpus)

    def starting_at(self, epoch: int, cursors: np.ndarray) -> "Mix":
        """Return a copy whose windows start at ``cursors`` in ``epoch``."""
        other: Mix = self.copy_with(self.children)
        other.windows = self.windows.starting_at(epoch, cursors)
        other._direct_reads = 0, None
        return other

    def _branch(self, numbers: Iterator[int]) -> Branch:
        children = [
            m._branch(numbers) if isinstance(m, Mix) else Leaf(next(numbers), len(m))
            for m in self._members
        ]
        return Branch(self._rule, children)

    def _named_corpora(self) -> Iterator[tuple[str, DatasetView, int]]:
        """Yield each corpus with its name, and the key of its permutation."""
        for name, member in zip(self._rule.names, self._members, strict=True):
            if not isinstance(member, Mix):
                yield name, member, key_of(self._seed, name)
                continue
            for path, corpus, key in member._named_corpora():
                yield f"{name}/{path}".strip("/"), corpus, key_of(self._seed, name, key)

    def with_children(self, children: Sequence[DatasetView]) -> "Mix":
        rest = iter(children)
        members = [
            rebuilt(m, lambda _: next(rest)) if isinstance(m, Mix) else next(rest)
            for m in self._members
        ]
        return Mix(members, self._rule, self._seed, self.own_traits.one_corpus)

    def __len__(self) -> int:
        return self.quota_tree.rows

    def route(self, indices: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        parts, back = self.parts(indices, epoch)
        rows = np.concatenate([rows for _, rows in parts])
        owners = self.windows.layout(epoch).owners(indices)
        return owners, rows if back is None else rows[back]

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        # Each corpus serves a run of indices, so sorting them groups them.
        if not len(indices):
            return [(0, indices)], None
        layout, back = self.windows.layout(epoch), None
        if (indices[1:] < indices[:-1]).any():
            if self.quota_tree.is_plain:
                # Rounds ask for many shuffled rows of one corpus. These need no sort.
                run = int(layout.bounds.searchsorted(indices.min(), "right")) - 1
                number, start = layout.corpora[run], layout.bounds[run]
                if indices.max() < start + len(self.children[number]):
                    return [(number, indices - start)], None
            order = indices.argsort()
            indices, back = indices[order], np.empty_like(order)
            back[order] = np.arange(len(order))
        edges = indices.searchsorted(layout.bounds)
        return [
            (
                layout.corpora[run],
                self.windows.rows(layout, run, indices[edges[run] : edges[run + 1]]),
            )
            for run in (edges[1:] > edges[:-1]).nonzero()[0].tolist()
        ], back

    def _direct(self, epoch: int) -> DirectReads | None:
        if len(self.children) < 2:
            return None
        if self._direct_reads[0] != epoch:
            self._direct_reads = epoch, DirectReads.of(self.children, epoch)
        return self._direct_reads[1]

    def expect_single_batches(self, epoch: int) -> None:
        if direct := self._direct(epoch):
            direct.tabulate(self, epoch)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        if len(indices) and (direct := self._direct(epoch)):
            corpora = self.windows.layout(epoch).owners(indices)
            if (samples := direct.fetch(self, indices, corpora, epoch)) is not None:
                return self.renumbered(samples, indices, epoch)
        return super().fetch(indices, epoch)

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self._is_flat:  # Each child is one corpus, so the layout alone says which.
            return self.windows.layout(epoch).owners(indices)
        return super().corpus_of(indices, epoch)

    @cached_property
    def _lends_collator(self) -> bool:
        """Whether a corpus with no collator borrows one that needs an ``id``."""
        try:
            lent = any(c.collator is None for c in self.children) and self.collator
        except ValueError:  # The collators differ, so the mix needs a collate_fn.
            return False
        return hasattr(lent, "__self__") or getattr(lent, "is_ready", False)

    @cached_property
    def traits(self) -> Traits:
        found = super().traits
        return found._replace(own_ids=found.own_ids and not self._lends_collator)

    def renumbered(self, samples: Samples, indices: np.ndarray, epoch: int) -> Samples:
        if not self._lends_collator or not len(samples):
            return super().renumbered(samples, indices, epoch)
        add = isinstance(samples[0], dict) or self._lender_gives_dicts(epoch)
        return with_ids(samples, indices, add=add)

    def _lender_gives_dicts(self, epoch: int) -> bool:
        """Say whether the borrowed collator takes dicts, as opposed to bare tensors."""
        if hasattr(self.collator, "__self__"):
            return False  # fairseq's collaters for bare tensors take them as they are.
        lenders = (c for c in self.children if c.collator and len(c))
        rows = (c.fetch(np.zeros(1, np.int64), epoch)[0] for c in lenders)
        return isinstance(next(rows, {}), dict)


def _unshuffled(view: DatasetView) -> DatasetView:
    if isinstance(view, Shuffle):
        return _unshuffled(view.inner)
    return rebuilt(view, _unshuffled) if isinstance(view, Mix) else view
