"""From a split's node to its dataset.

A mix's slice, filter and maps are applied to its corpora, and the mixing comes last, so
every ratio and share is of the rows that are kept.
"""

from __future__ import annotations

from dataclasses import replace

from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.hashing import key_of
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.filtered import FilteredDataset
from fairseq_ext.recipe.building import cleaning
from fairseq_ext.recipe.building.excluding import without_excluded
from fairseq_ext.recipe.building.lm_documents import as_lines
from fairseq_ext.recipe.building.maps import apply_step
from fairseq_ext.recipe.building.mixing import check_batches, mix_split
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.recipe.building.slicing import Slicer
from fairseq_ext.recipe.building.sources import Sources
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import (
    BinarizedNode,
    FilesNode,
    Filter,
    Node,
    TaskNode,
)


class RecipeBuilder:
    """Builds the splits of one run."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        # A `python` filter may remember the rows that it has seen, so a split that has
        # one is built only once.
        self._built_once: dict[tuple[str, str], list[RecipeCorpus]] = {}

    def dataset(self, split: str, root: Node) -> DatasetView:
        """Return a split's mix, with its collater."""
        schema, collator = self.schema, self.schema.collator(split)
        corpora = self.corpora(split, root)
        has_stock_rows = any(corpus.is_finished for corpus in corpora)
        has_one_collator = schema.collates_stock_rows or not has_stock_rows
        # A corpus that is listed many times is finished once, unless that adds noise.
        keys = [
            (corpus.rows, corpus.pair, corpus.node.name if schema.adds_noise else None)
            for corpus in corpora
        ]
        finished: dict[object, DatasetView] = {}
        for key, corpus in zip(keys, corpora, strict=True):
            if key not in finished:
                with errors_from(corpus.node.context):
                    lines = replace(corpus, rows=as_lines(corpus, schema))
                    rows = schema.finish(lines, split)
                if not has_one_collator and not corpus.is_finished:
                    rows = rows.collate(collator)
                finished[key] = rows
        members = (finished[key] for key in keys)
        dataset = mix_split(root, members, schema.inputs)
        if collator is not None and has_one_collator:
            dataset = dataset.collate(collator)
        # Clips always collate, and trying that would open their files at every start.
        if not all(corpus.clips and not corpus.has_python_map for corpus in corpora):
            with errors_from(root.where):
                check_batches(dataset)
        return dataset

    def corpora(
        self, split: str, root: Node, *, maps: bool = True
    ) -> list[RecipeCorpus]:
        """Return a split's corpora, in order, after its slices, filters and maps.

        Without ``maps`` the same rows are returned, as they are before the maps.
        """
        key = split, repr(root)
        built = self._built_once.get(key) or _SplitBuilder(self, split).build(root)
        if any(node.filter.python for node in root.walk()):
            self._built_once[key] = built
        return built if maps else list(map(_without_maps, built))

    def held_out_corpora(self, split: str) -> list[RecipeCorpus]:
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
        self._names: list[str] = []
        self._held_out: dict[tuple[str, ...], cleaning.HeldOut] = {}
        # A corpus that is listed many times is opened, filtered and mapped once.
        self._opened: dict[str, RecipeCorpus] = {}
        self._filtered: dict[tuple[object, ...], Corpus] = {}
        self._mapped: dict[tuple[object, ...], RecipeCorpus] = {}

    def build(self, root: Node) -> list[RecipeCorpus]:
        self._names = [node.name for node in root.corpora()]
        # On a cold cache, each rank tokenises the files that no other rank has begun.
        files = [node for node in root.walk() if isinstance(node, FilesNode)]
        shared_map(self._open_early, files)
        slicer = Slicer(self._open, self._sources.reader, self._filter_and_map)
        return slicer.corpora(root)

    def _open_early(self, node: Node) -> None:
        with errors_from(node.context):
            self._open(node)

    def _open(self, node: Node) -> RecipeCorpus:
        if not isinstance(node, (FilesNode, BinarizedNode)):
            return self._sources.open(node)  # Not shared: its name seeds its rows.
        key = node.identity
        if key not in self._opened:
            self._opened[key] = self._sources.open(node)
        return replace(self._opened[key], node=node)

    def _filter_and_map(
        self, corpora: list[RecipeCorpus], node: Node
    ) -> list[RecipeCorpus]:
        corpora = [self._filter(corpus, node.filter) for corpus in corpora]
        if node.filter.compares_rows:
            held_out = self._held_out_by(node)
            corpora = cleaning.clean(corpora, node, held_out, self._schema)
        # After `unique`, or an excluded row's next copy would take its place.
        for file in node.filter.exclude:
            corpora = without_excluded(corpora, file, self._names)
        return [self._map(corpus, node) for corpus in corpora]

    def _filter(self, corpus: RecipeCorpus, tests: Filter) -> RecipeCorpus:
        """Apply the tests that look at one row at a time."""
        bounds = tests.min_length, tests.max_length, tests.max_length_ratio
        if tests.python is None and all(bound is None for bound in bounds):
            return corpus
        key = corpus.rows, corpus.pair, repr((bounds, tests.python))
        if key not in self._filtered:
            self._filtered[key] = FilteredDataset(
                corpus.rows,
                resolve(tests.python) if tests.python else None,
                min_length=tests.min_length,
                max_length=tests.max_length,
                max_length_ratio=tests.max_length_ratio,
            ).own_record
        return replace(corpus, rows=self._filtered[key])

    def _held_out_by(self, node: Node) -> cleaning.HeldOut:
        splits = tuple(node.held_out)
        if splits not in self._held_out:
            each = map(self._builder.held_out_corpora, splits)
            self._held_out[splits] = cleaning.HeldOut([c for own in each for c in own])
        return self._held_out[splits]

    def _map(self, corpus: RecipeCorpus, node: Node) -> RecipeCorpus:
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


def _without_maps(corpus: RecipeCorpus) -> RecipeCorpus:
    def unmapped(rows: Corpus) -> Corpus:
        return rows.rebuilt(keeps=lambda step: step.transform not in corpus.maps)

    return replace(corpus, rows=corpus.rows.each_corpus(unmapped))
