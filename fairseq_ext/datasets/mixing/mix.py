"""The dataset behind ``ConcatDataset`` and ``MixedDataset``."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.quotas import Branch, Leaf
from fairseq_ext.core.rules import Ratios, Weights
from fairseq_ext.datasets.mixing.direct import DirectReads
from fairseq_ext.datasets.mixing.windows import Windows
from fairseq_ext.datasets.select.shuffled import Shuffle
from fairseq_ext.datasets.traits import NEW_ROWS, Traits
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.walks import push, rebuilt
from fairseq_ext.datasets.wrapper import Parts, Wrapper
from fairseq_ext.samples.rows import Samples, with_ids


class Mix(Wrapper):
    """Members mixed by a rule. Inner mixes dissolve, so its children are corpora."""

    commutes, drop_reason = True, None
    names: Sequence[str] = ()
    _reads: tuple[int, DirectReads | None] = 0, None

    def __init__(
        self,
        members: Sequence[DatasetView],
        rule: Ratios | Weights,
        seed: int,
        one_corpus: bool = False,
    ) -> None:
        self._rule, self._seed = rule, seed
        given = [push(member, lambda corpus: corpus) for member in members]
        # A window is only fair over rows that stay where they are.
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
        """Return one pass over each corpus, which has an index for every row."""
        rule = Ratios.of(self.names, 1)
        return Mix(self.children, rule, self._seed, self.own_traits.one_corpus)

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
        back = None
        if (indices[1:] < indices[:-1]).any():
            order = indices.argsort()
            indices, back = indices[order], np.empty_like(order)
            back[order] = np.arange(len(order))
        layout = self.windows.layout(epoch)
        cuts = indices.searchsorted(layout.bounds)
        return [
            (
                layout.corpora[run],
                self.windows.rows(layout, run, indices[cuts[run] : cuts[run + 1]]),
            )
            for run in (cuts[1:] > cuts[:-1]).nonzero()[0].tolist()
        ], back

    def _direct(self, epoch: int) -> DirectReads | None:
        if self._reads[0] != epoch:
            self._reads = epoch, DirectReads.of(self.children, epoch)
        return self._reads[1]

    def expect_single_batches(self, epoch: int) -> None:
        """Prepare, before workers copy it, to be asked for one batch at a time."""
        if self.children[1:] and (direct := self._direct(epoch)):
            direct.tabulate(self, epoch)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        direct = self._direct(epoch) if len(indices) and self.children[1:] else None
        samples = direct.fetch(self, indices, epoch) if direct else None
        if samples is None:
            return super().fetch(indices, epoch)
        return self.renumbered(samples, indices, epoch)

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self._is_flat:  # Then no row need be drawn.
            return self.windows.layout(epoch).owners(indices)
        return super().corpus_of(indices, epoch)

    @cached_property
    def _lends_collator(self) -> bool:
        """Whether a corpus must use another's collator, which wants an ``id``."""
        try:
            lent = any(c.collator is None for c in self.children) and self.collator
        except ValueError:  # They disagree, so the mix will be given its own.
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
        """Say whether a bare tensor must become a dict, to be like the lender's."""
        if hasattr(self.collator, "__self__"):
            return False  # fairseq's collaters for bare tensors take them as they are.
        lenders = (c for c in self.children if c.collator and len(c))
        rows = (c.fetch(np.zeros(1, np.int64), epoch)[0] for c in lenders)
        return isinstance(next(rows, {}), dict)


def _unshuffled(view: DatasetView) -> DatasetView:
    if isinstance(view, Shuffle):
        return _unshuffled(view.inner)
    return rebuilt(view, _unshuffled) if isinstance(view, Mix) else view
