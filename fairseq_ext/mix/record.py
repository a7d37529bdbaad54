"""The record of a mix, behind ``ConcatDataset`` and ``MixedDataset``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from typing import cast

import numpy as np

from fairseq_ext.core.gather import CorpusFiles
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import BARE, blocks
from fairseq_ext.core.quotas import Branch, Leaf
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.core.rules import Ratios, Weights
from fairseq_ext.corpus.record import Corpus, record_of
from fairseq_ext.corpus.routed import Parts, Routed, UsedParts
from fairseq_ext.corpus.traits import NEW_ROWS, MixKind, Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.mix.windows import Windows
from fairseq_ext.samples.rows import Rows, Samples, concatenate, take, with_ids

#: For each mix above a corpus, from the outermost: its seed, and its name for it.
PartPath = tuple[tuple[int, str], ...]


class Mix(Routed):
    """Corpora that share an epoch. It is always flat: only ``quota_tree`` nests.

    Args:
        corpora: One that is itself a whole mix is replaced by its own corpora.
        tree: Has a leaf for each of them.
    """

    passes_steps_down = True
    children: Sequence[Corpus]
    quota_tree: Branch

    def __init__(
        self,
        corpora: Sequence[Corpus],
        tree: Branch,
        paths: Sequence[PartPath],
        one_corpus: bool,
    ) -> None:
        flat: list[tuple[Corpus, PartPath]] = []
        self.quota_tree = tree = _flattened(tree, corpora, paths, flat)
        self.children, self._paths = zip(*flat, strict=True)
        self.names = [_name_of(path) for path in self._paths]
        self._is_flat = len(self.mixed) == len(self.children)
        self.windows = Windows(tree, self.children, list(map(_key_of, self._paths)))
        self.own_traits = (Traits() if tree.is_plain else NEW_ROWS) | Traits(
            one_corpus=one_corpus or any(c.traits.one_corpus for c in corpora),
            steered=len(tree.updates) > 1 or any(tree.adapting()),
        )
        if not tree.is_plain:
            self.mix_kind = MixKind.WEIGHTS if tree.has_weights else MixKind.RATIOS

    @classmethod
    def of(
        cls,
        members: Sequence[Corpus],
        rule: Ratios | Weights,
        seed: int,
        one_corpus: bool = False,
    ) -> Mix:
        tree = Branch(rule, [Leaf(n, len(member)) for n, member in enumerate(members)])
        paths = [((seed, name),) for name in rule.names]
        mix = cls([member.by_corpus() for member in members], tree, paths, one_corpus)
        # A partial pass uses rows evenly only if they keep their indices from epoch
        # to epoch, so shuffles are removed unless every pass is whole.
        fixed = mix.in_fixed_order()
        return mix if fixed.quota_tree.is_plain else fixed

    def with_children(self, children: Sequence[DatasetView]) -> Mix:
        corpora, one_corpus = list(map(record_of, children)), self.own_traits.one_corpus
        return Mix(corpora, self.quota_tree, self._paths, one_corpus)

    def in_fixed_order(self) -> Mix:
        corpora = [corpus.in_fixed_order() for corpus in self.children]
        return self if corpora == list(self.children) else self.with_children(corpora)

    def whole(self) -> Mix:
        """Return one pass over each corpus: a mix in which every row has one index."""
        rule = Ratios.of(self.names, 1)
        return Mix.of(self.children, rule, 1, self.own_traits.one_corpus)

    def starting_at(self, epoch: int, cursors: np.ndarray) -> Mix:
        """Return a copy whose windows start at ``cursors`` in ``epoch``."""
        other = self.fresh_copy()
        other.windows = self.windows.starting_at(epoch, cursors)
        return other

    @cached_property
    def budgets(self) -> list[int | None]:
        return [budget for corpus in self.children for budget in corpus.budgets]

    # From indices to the corpora's rows.

    def __len__(self) -> int:
        return self.quota_tree.rows

    def _runs(self, indices: np.ndarray, epoch: int) -> Parts:
        """Group indices by the run of the layout in which they lie."""
        layout, back = self.windows.layout(epoch), None
        if (indices[1:] < indices[:-1]).any():
            if self.quota_tree.is_plain:
                # Rounds ask for many shuffled rows of one corpus. These need no sort.
                run = int(layout.bounds.searchsorted(indices.min(), "right")) - 1
                size = self.windows.sizes[layout.corpora[run]]
                if indices.max() < layout.bounds[run] + size:
                    return [(run, indices)], None
            order = indices.argsort()
            indices, back = indices[order], np.empty_like(order)
            back[order] = np.arange(len(order))
        edges = indices.searchsorted(layout.bounds)
        runs = (edges[1:] > edges[:-1]).nonzero()[0].tolist()
        return [(run, indices[edges[run] : edges[run + 1]]) for run in runs], back

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        parts, back = self.parts_of_uses(indices, Uses(epoch))
        return [(number, rows) for number, rows, _ in parts], back

    def parts_of_uses(self, indices: np.ndarray, uses: Uses) -> UsedParts:
        if not len(indices):
            return [(0, indices, Uses(uses.epoch))], None
        windows, layout = self.windows, self.windows.layout(uses.epoch)
        (runs, back), parts, done = self._runs(indices, uses.epoch), [], 0
        is_nested = self.traits.varies_by_use and not uses.are_usual
        if is_nested and back is not None:
            uses = uses.take(back.argsort())
        for run, own in runs:
            number, rows = layout.corpora[run], windows.rows(layout, run, own)
            found = windows.uses(layout, run, own, rows)
            if is_nested:  # This mix is itself used several times, by another.
                outer = uses.take(np.arange(done, done := done + len(own)))
                passes = -(-layout.quotas()[number] // windows.sizes[number])
                repeats = found.repeats + outer.repeats * passes
                found = Uses(uses.epoch, repeats, found.ahead + outer.ahead)
            parts.append((number, rows, found))
        return parts, back

    def corpus_of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self._is_flat:  # Each child is one corpus, so the layout alone says which.
            return self.windows.layout(epoch).owners(indices)
        return super().corpus_of(indices, epoch)

    # Reading. A call for each of a hundred corpora would cost more than its rows do, so
    # the rows of all token files are read together.

    @cached_property
    def _token_files(self) -> CorpusFiles | None:
        """The files of all corpora, if they are alike."""
        each = [corpus.source.token_files() or {} for corpus in self.children]
        forms = {tuple((name, f.dtype) for name, f in own.items()) for own in each}
        is_alike = len(forms) == 1 and len(self._stock_pairs) in (0, len(each))
        return CorpusFiles(each) if is_alike and each[0] else None

    @cached_property
    def _stock_pairs(self) -> list[DatasetView]:
        sources = (corpus.source for corpus in self.children)
        return [s for s in sources if getattr(s, "is_stock_pairs", False)]

    @cached_property
    def _adds_ids(self) -> bool | None:
        """Whether all corpora add ids, or none does. None if a step does more."""
        maps = [[step.transform for step in corpus.steps] for corpus in self.children]
        answers = {any(transform.adds_ids for transform in own) for own in maps}
        only_collate = all(transform.collator for own in maps for transform in own)
        return answers.pop() if only_collate and len(answers) == 1 else None

    @cached_property
    def _tables(self) -> dict[int, np.ndarray]:
        """The result of ``_source_rows`` for all indices, in at most one epoch."""
        return {}

    def _source_rows(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if epoch in self._tables:
            return self._tables[epoch].take(indices).astype(np.int64)
        parts, back = self.parts(indices, epoch)
        rows = np.concatenate([self.children[n].source_rows(r) for n, r in parts])
        return rows if back is None else rows[back]

    def expect_single_batches(self, epoch: int) -> None:
        """Route the whole epoch now, so that a batch needs no call for each corpus."""
        is_plain = self._token_files and self._adds_ids is not None
        if is_plain and len(self.children) > 1 and epoch not in self._tables:
            most = max(len(corpus.source) for corpus in self.children)
            table = np.empty(len(self), np.min_scalar_type(-most - 1))
            for indices in blocks(0, len(self)):
                table[indices] = self._source_rows(indices, epoch)
            self._tables = {epoch: table}

    def _gathered(
        self, files: CorpusFiles, corpora: np.ndarray, rows: np.ndarray
    ) -> Rows:
        columns = files.read(corpora, rows)
        if self._stock_pairs:
            return Rows({"id": rows, **columns})
        return Rows(dict(columns), bare=list(columns) == [BARE])

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        are_plain = all(source.token_files() for source in self._stock_pairs)
        files = self._token_files
        if not (files and are_plain and len(indices)):
            return super().fetch_uses(indices, uses)
        epoch = uses.epoch
        if self._adds_ids is not None:
            corpora = self.windows.layout(epoch).owners(indices)
            samples: Samples = self._gathered(
                files, corpora, self._source_rows(indices, epoch)
            )
            samples = with_ids(samples, indices, add=self._adds_ids)
            return self.renumbered(samples, indices, epoch)
        parts, back = self.parts_of_uses(indices, uses)
        traced = [self.children[number].traced(rows) for number, rows, _ in parts]
        sizes = [len(rows) for _, rows, _ in parts]
        corpora = np.repeat([number for number, _, _ in parts], sizes)
        table = self._gathered(
            files, corpora, np.concatenate([own[0] for own in traced])
        )
        starts = offsets_of(sizes).tolist()
        samples = concatenate(
            [
                self.children[number].through_steps(
                    table[at : at + len(rows)], own, used
                )
                for (number, rows, used), own, at in zip(
                    parts, traced, starts, strict=False
                )
            ]
        )
        samples = samples if back is None else take(samples, back)
        return self.renumbered(samples, indices, epoch)

    # Ids.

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


def mix_in(dataset: DatasetView) -> Mix | None:
    """Return the mix whose indices are the dataset's own, if there is one."""
    while dataset.keeps_indices:
        [dataset] = dataset.children
    return None if dataset.quota_tree is None else cast(Mix, dataset)


def with_mix(dataset: DatasetView, mix: DatasetView) -> DatasetView:
    """Return a copy of the dataset, with another in the place of ``mix_in``'s."""
    if not dataset.keeps_indices:
        return mix
    return dataset.with_children([with_mix(dataset.children[0], mix)])


def members(dataset: DatasetView) -> Mapping[str, DatasetView]:
    """Return the datasets that get a quota, by name.

    These are the corpora, except that a slice or shuffle of a mix counts as one member.
    A saved position has a checksum and a cursor for each member.
    """
    mix = mix_in(dataset)
    if mix is None:
        return {"data": dataset}
    return dict(zip(mix.names, mix.children, strict=True))


def mixes_within(dataset: DatasetView) -> list[Mix]:
    """Return the mixes at any depth, such as one below a slice, outermost first."""
    return [cast(Mix, part) for part in dataset.descendants() if part.quota_tree]


def _flattened(
    node: Branch,
    corpora: Sequence[Corpus],
    paths: Sequence[PartPath],
    flat: list[tuple[Corpus, PartPath]],
) -> Branch:
    """Add the corpora below ``node`` to ``flat``; return a tree with their sizes."""
    children: list[Branch | Leaf] = []
    for child in node.children:
        if isinstance(child, Branch):
            children.append(_flattened(child, corpora, paths, flat))
            continue
        corpus, path = corpora[child.number], paths[child.number]
        if corpus.source.quota_tree and not (corpus.rows or corpus.steps):
            inner = cast(Mix, corpus.source)
            below = [path + own for own in inner._paths]
            children.append(_flattened(inner.quota_tree, inner.children, below, flat))
        else:
            children.append(Leaf(len(flat), len(corpus)))
            flat.append((corpus, path))
    return Branch(node.rule, children)


def _name_of(path: PartPath) -> str:
    names = [name for _, name in reversed(path)]
    return reduce(lambda below, name: f"{name}/{below}".strip("/"), names)


def _key_of(path: PartPath) -> int:
    """Return the key of a corpus's permutation."""
    *outer, own = path
    return reduce(lambda key, mix: key_of(*mix, key), reversed(outer), key_of(*own))
