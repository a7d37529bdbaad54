"""From a split's node to its dataset.

A mix's slice, filter and maps are applied to its corpora, and the mixing comes last, so
every ratio and share is of the rows that are kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.hashing import key_of
from fairseq_ext.datasets.combine.transformed import Transform, Transformed
from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.select.filtered import FilteredDataset
from fairseq_ext.datasets.select.subset import SubsetDataset
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.walks import rebuilt
from fairseq_ext.datasets.wrapper import Wrapper
from fairseq_ext.recipe.build import cleaning
from fairseq_ext.recipe.build.lm_documents import as_lines
from fairseq_ext.recipe.build.maps import apply_step
from fairseq_ext.recipe.build.mixing import check_batches, mix_split
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.recipe.build.sources import Sources
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import (
    BinarizedNode,
    FilesNode,
    Node,
    Pair,
    Slice,
    TaskNode,
)


class _Built(NamedTuple):
    corpora: list[Corpus]
    #: The maps that sources came with, as opposed to those of the recipe.
    source_maps: set[Transform]


class RecipeBuilder:
    """Builds the splits of one run."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        # A `python` filter may remember the rows that it has seen, so a split that has
        # one is built only once.
        self._built_once: dict[tuple[str, str], _Built] = {}

    def dataset(self, split: str, root: Node) -> DatasetView:
        """Return a split's mix, with its collater."""
        schema, collator = self.schema, self.schema.collator(split)
        corpora = self.corpora(split, root)
        has_stock_rows = any(corpus.is_finished for corpus in corpora)
        has_one_collator = schema.collates_stock_rows or not has_stock_rows
        finished: dict[tuple[DatasetView, Pair | None], DatasetView] = {}
        for corpus in corpora:
            if (corpus.rows, corpus.pair) not in finished:
                with errors_from(corpus.node.context):
                    lines = replace(corpus, rows=as_lines(corpus, schema))
                    rows = schema.finish(lines, split)
                if not has_one_collator and not corpus.is_finished:
                    rows = rows.collate(collator)
                finished[corpus.rows, corpus.pair] = rows
        members = (finished[corpus.rows, corpus.pair] for corpus in corpora)
        dataset = mix_split(root, members, schema.inputs)
        if collator is not None and has_one_collator:
            dataset = dataset.collate(collator)
        with errors_from(root.where):
            check_batches(dataset)
        return dataset

    def corpora(self, split: str, root: Node, *, maps: bool = True) -> list[Corpus]:
        """Return a split's corpora, in order, after its slices, filters and maps.

        Without ``maps`` the same rows are returned, as they are before the maps.
        """
        key = split, repr(root)
        built = self._built_once.get(key) or _SplitBuilder(self, split).build(root)
        if any(node.filter.python for node in root.walk()):
            self._built_once[key] = built
        if maps:
            return built.corpora
        distinct = {corpus.rows for corpus in built.corpora}
        unmapped = {rows: _without_maps(rows, built.source_maps) for rows in distinct}
        return [replace(c, rows=unmapped[c.rows]) for c in built.corpora]

    def held_out_corpora(self, split: str) -> list[Corpus]:
        """Return the corpora of a split that ``not_in`` names."""
        inputs = self.schema.inputs
        if inputs.recipe and split in inputs.recipe.splits:
            return self.corpora(split, inputs.recipe.splits[split])
        cls = BinarizedNode if BinarizedNode.kind in self.schema.kinds else TaskNode
        root = cls(name=split, where="`not_in`", folder=inputs.data_folder, split=split)
        return self.corpora(split, root)


class _SplitBuilder:
    """Opens, slices, filters and maps the corpora of one split."""

    def __init__(self, builder: RecipeBuilder, split: str) -> None:
        self._builder, self._schema = builder, builder.schema
        self._sources = Sources(builder.schema, split)
        self._source_maps: set[Transform] = set()
        self._held_out: dict[str, list[Corpus]] = {}
        # A corpus that is listed many times is opened, filtered and mapped once.
        self._opened: dict[str, Corpus] = {}
        self._filtered: dict[tuple[object, ...], DatasetView] = {}
        self._mapped: dict[tuple[object, ...], Corpus] = {}

    def build(self, root: Node) -> _Built:
        # On a cold cache, each rank tokenises the files that no other rank has begun.
        shared_map(self._open, (n for n in root.walk() if isinstance(n, FilesNode)))
        return _Built(self._corpora_of(root), self._source_maps)

    def _corpora_of(self, node: Node) -> list[Corpus]:
        if node.children:
            children = node.children.values()
            corpora = [c for child in children for c in self._corpora_of(child)]
        else:
            corpora = [self._open(node)]
            self._source_maps |= _maps_in(corpora[0].rows)
        with errors_from(node.context):
            own_slice = node.slice
            if node.slice and len(corpora) > 1:
                parts = sliced([corpus.rows for corpus in corpora], node.slice)
                pairs = zip(corpora, parts, strict=True)
                corpora, own_slice = [replace(c, rows=rows) for c, rows in pairs], None
            corpora = [self._filter(corpus, node, own_slice) for corpus in corpora]
            if node.filter.compares_rows:
                held_out = self._held_out_by(node)
                corpora = cleaning.clean(corpora, node, held_out, self._schema)
            return [self._map(corpus, node) for corpus in corpora]

    def _open(self, node: Node) -> Corpus:
        with errors_from(node.context):
            if not isinstance(node, (FilesNode, BinarizedNode)):
                return self._sources.open(node)  # Its seed depends on its name.
            key = repr(replace(node, name="", where="", ratio=1, weight=None))
            if key not in self._opened:
                self._opened[key] = self._sources.open(node)
            return replace(self._opened[key], node=node)

    def _filter(self, corpus: Corpus, node: Node, own_slice: Slice | None) -> Corpus:
        """Apply a slice, and then the tests that look at one row at a time."""
        tests = node.filter
        bounds = tests.min_length, tests.max_length, tests.max_length_ratio
        key = corpus.rows, corpus.pair, repr((own_slice, bounds, tests.python))
        if key not in self._filtered:
            rows = sliced([corpus.rows], own_slice)[0] if own_slice else corpus.rows
            if tests.python or any(bound is not None for bound in bounds):
                rows = FilteredDataset(
                    rows,
                    resolve(tests.python) if tests.python else None,
                    min_length=tests.min_length,
                    max_length=tests.max_length,
                    max_length_ratio=tests.max_length_ratio,
                )
            self._filtered[key] = rows
        return replace(corpus, rows=self._filtered[key])

    def _held_out_by(self, node: Node) -> list[Corpus]:
        for split in node.held_out:
            if split not in self._held_out:
                self._held_out[split] = self._builder.held_out_corpora(split)
        return [corpus for split in node.held_out for corpus in self._held_out[split]]

    def _map(self, corpus: Corpus, node: Node) -> Corpus:
        if not node.steps:
            return corpus
        name, is_random = corpus.node.name, any(step.is_random for step in node.steps)
        key = corpus.rows, corpus.pair, repr(node.steps), name if is_random else None
        if key not in self._mapped:
            mapped = corpus
            for number, step in enumerate(node.steps):
                seed = key_of(self._schema.inputs.seed, name, node.name, number)
                line = step.where.rpartition(", ")[2]
                with errors_from(f"map `{step.name}` on {line}"):
                    mapped = apply_step(mapped, step, self._schema, seed)
            self._mapped[key] = mapped
        return replace(self._mapped[key], node=corpus.node)


def sliced(datasets: Sequence[DatasetView], part: Slice) -> list[DatasetView]:
    """Slice the datasets as if laid end to end, and return what is left of each."""
    if len(datasets) == 1:
        return [SubsetDataset(datasets[0], **part.set_keys())]
    sizes = [len(dataset) for dataset in datasets]
    whole = SubsetDataset(range(sum(sizes)), **part.set_keys())
    rows = np.sort(whole.rows(np.arange(len(whole)), 1))
    starts = np.cumsum([0, *sizes])
    kept = np.split(rows, rows.searchsorted(starts[1:-1]))
    return [
        SubsetDataset(dataset, indices=own - start)
        for dataset, own, start in zip(datasets, kept, starts, strict=False)
    ]


def _maps_in(rows: DatasetView) -> set[Transform]:
    return {v.transform for v in rows.descendants() if isinstance(v, Transformed)}


def _without_maps(rows: DatasetView, kept: set[Transform]) -> DatasetView:
    """Return the same rows with only the ``kept`` maps."""
    if _maps_in(rows) <= kept or not isinstance(rows, Wrapper):
        return rows
    is_removed = isinstance(rows, Transformed) and rows.transform not in kept
    if is_removed or isinstance(rows, Facade):
        return _without_maps(rows.inner, kept)
    return rebuilt(rows, lambda child: _without_maps(child, kept))


class Builder:  # SHIM
    def __init__(
        self, schema: Any, split: str, seed: int, *, maps: bool = True
    ) -> None:
        schema.inputs.seed = seed
        self._builder = vars(schema).setdefault("_builder", RecipeBuilder(schema))
        self._split, self._maps = split, maps

    def build(self, root: Node) -> DatasetView:
        return self._builder.dataset(self._split, root)

    def corpora(self, root: Node) -> list[Corpus]:
        return self._builder.corpora(self._split, root, maps=self._maps)
