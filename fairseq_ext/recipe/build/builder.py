"""From a split's node to its dataset."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.errors import errors_from, explained
from fairseq_ext.core.hashing import key_of
from fairseq_ext.datasets.combine.transformed import Transform, Transformed
from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.mixing.concat import ConcatDataset
from fairseq_ext.datasets.mixing.weighted import MixedDataset
from fairseq_ext.datasets.select.filtered import FilteredDataset
from fairseq_ext.datasets.select.subset import SubsetDataset
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.walks import rebuilt
from fairseq_ext.datasets.wrapper import Wrapper
from fairseq_ext.recipe.build import cleaning
from fairseq_ext.recipe.build.lm_documents import as_lines
from fairseq_ext.recipe.build.maps import apply_step
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.recipe.build.sources import Sources
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.recipe.nodes.parse import WEIGHT_KEYS, is_weighted
from fairseq_ext.samples.seeding import seeded

_NOISE = ("word_dropout", "word_mask", "word_shuffle", "python")
_SHARE_KEYS = ("ratio", "weight")


def sliced(datasets: list[Any], options: dict[str, Any]) -> list[SubsetDataset]:
    """Slice the datasets as if laid end to end, and return what is left of each."""
    if len(datasets) == 1:
        return [SubsetDataset(datasets[0], **options)]
    sizes = [len(dataset) for dataset in datasets]
    whole = SubsetDataset(range(sum(sizes)), **options)
    rows = np.sort(whole.rows(np.arange(len(whole)), 1))
    starts = np.cumsum([0, *sizes])
    parts = np.split(rows, rows.searchsorted(starts[1:-1]))
    return [
        SubsetDataset(dataset, indices=part - start)
        for dataset, part, start in zip(datasets, parts, starts, strict=False)
    ]


class Builder:
    """Builds one split.

    A mix's slice, filter and maps are applied to its corpora, and the mixing comes
    last, so every ratio and share is of the rows that are kept.
    """

    def __init__(
        self, schema: Schema, split: str, seed: int, *, maps: bool = True
    ) -> None:
        self._schema, self._split, self._seed, self._maps = schema, split, seed, maps
        self._sources = Sources(schema, split, seed)
        apart = getattr(schema.task.ext_options, "one_corpus_batches", False)
        self._mixing: dict[str, Any] = {"seed": seed, "one_corpus_batches": apart}
        # A corpus listed many times is opened, and scanned, once.
        self._opened: dict[str, Corpus] = {}
        self._adjusted: dict[tuple[Any, ...], Corpus] = {}
        self._held_out: dict[str, list[Corpus]] = {}
        #: The maps that sources came with, as opposed to those of the recipe.
        self._own_maps: set[Transform] = set()

    def corpora(self, root: Node) -> list[Corpus]:
        """Return a split's corpora, in order, after all that the recipe does to them.

        A `python` filter may remember what it has seen, so it is never run twice.
        """
        judged = vars(self._schema).setdefault("_judged", {})
        key = self._split, repr(root)
        if key not in judged:
            # On a cold cache, each rank takes the corpora that no other has in hand.
            files = (node for node in root.walk() if node.kind in ("text", "records"))
            shared_map(self._opened_early, files)
        found, own_maps = judged.get(key) or (self._below(root), self._own_maps)
        if any("python" in node.options.get("filter", ()) for node in root.walk()):
            judged[key] = found, own_maps
        if self._maps:
            return found
        bare = {rows: _unmapped(rows, own_maps) for rows in {c.rows for c in found}}
        return [dataclasses.replace(corpus, rows=bare[corpus.rows]) for corpus in found]

    def _below(self, node: Node) -> list[Corpus]:
        found = [c for child in node.children.values() for c in self._below(child)]
        with errors_from(node.context):
            if not found:
                found = [self._open(node)]
                self._own_maps |= _transforms(found[0].rows)
            if "slice" in node.options and len(found) > 1:
                parts = sliced([corpus.rows for corpus in found], node.options["slice"])
                pairs = zip(found, parts, strict=True)
                found = [dataclasses.replace(c, rows=rows) for c, rows in pairs]
            found = [self._filtered(c, node, len(found) == 1) for c in found]
            return [self._mapped(c, node) for c in self._cleaned(found, node)]

    def _opened_early(self, node: Node) -> None:
        with errors_from(node.context):
            self._open(node)

    def _open(self, node: Node) -> Corpus:
        if node.kind in ("synthetic", "python", "task"):  # These are keyed by name.
            return self._sources.open(node)
        key = repr({k: v for k, v in node.options.items() if k not in _SHARE_KEYS})
        if key not in self._opened:
            self._opened[key] = self._sources.open(node)
        return dataclasses.replace(self._opened[key], node=node)

    def _filtered(self, corpus: Corpus, node: Node, slices: bool) -> Corpus:
        part = node.options.get("slice") if slices else None
        given = node.options.get("filter", {})
        tests = {k: v for k, v in given.items() if k not in ("unique", "not_in")}
        key = corpus.rows, corpus.pair, repr((part, tests))
        if key not in self._adjusted:
            rows = corpus.rows if part is None else sliced([corpus.rows], part)[0]
            if tests:
                predicate = resolve(tests.pop("python")) if "python" in tests else None
                rows = FilteredDataset(rows, predicate, **tests)
            self._adjusted[key] = dataclasses.replace(corpus, rows=rows)
        return dataclasses.replace(self._adjusted[key], node=corpus.node)

    def _cleaned(self, corpora: list[Corpus], node: Node) -> list[Corpus]:
        fields = node.options.get("filter", {}).get("unique")
        if not (fields or node.held_out):
            return corpora
        # A corpus that training never sees must not claim a row from one that it does.
        off = {id(n) for child in node.children.values() for n in _switched_off(child)}
        used = [corpus for corpus in corpora if id(corpus.node) not in off]
        if fields and used:
            used = cleaning.unique(
                used, None if fields is True else fields, self._schema
            )
        if node.held_out and used:
            held_out = [c for split in node.held_out for c in self._split_named(split)]
            used = cleaning.not_in(used, held_out, self._schema)
        kept = iter(used)
        return [c if id(c.node) in off else next(kept) for c in corpora]

    def _split_named(self, split: str) -> list[Corpus]:
        """Return the corpora of another split: the recipe's, or the data folder's."""
        if split not in self._held_out:
            task = self._schema.task
            kind = "binarized" if "binarized" in self._schema.kinds else "task"
            options = {kind: Path(task.ext_data_folder), "split": split}
            root = task.ext_recipe.splits.get(split) or Node(
                split, kind, "`not_in`", options
            )
            self._held_out[split] = Builder(self._schema, split, self._seed).corpora(
                root
            )
        return self._held_out[split]

    def _mapped(self, corpus: Corpus, node: Node) -> Corpus:
        is_noisy = any(step.name in _NOISE for step in node.steps)
        settings = repr([step[:2] for step in node.steps])
        key = corpus.rows, corpus.pair, settings, is_noisy and corpus.node.name
        if key not in self._adjusted:
            mapped = corpus
            for number, step in enumerate(node.steps):
                seed = key_of(self._seed, corpus.node.name, node.name, number)
                with errors_from(
                    f"map `{step.name}` on {step.where.rpartition(', ')[2]}"
                ):
                    mapped = apply_step(mapped, step, self._schema, seed)
            self._adjusted[key] = mapped
        return dataclasses.replace(self._adjusted[key], node=corpus.node)

    def build(self, root: Node) -> DatasetView:
        schema, collator = self._schema, self._schema.collator(self._split)
        corpora = self.corpora(root)
        is_shared = schema.collates_stock_rows or not any(
            c.is_finished for c in corpora
        )
        done: dict[tuple[Any, ...], DatasetView] = {}
        for corpus in corpora:
            if (corpus.rows, corpus.pair) not in done:
                with errors_from(corpus.node.context):
                    lines = dataclasses.replace(corpus, rows=as_lines(corpus, schema))
                    rows = schema.finish(lines, self._split)
                if not is_shared and not corpus.is_finished:
                    rows = rows.collate(collator)
                done[corpus.rows, corpus.pair] = rows
        dataset = self._mixed(root, (done[c.rows, c.pair] for c in corpora))
        if not root.children or "ratio" in root.options:
            dataset = self._alone(root, dataset)
        if collator is not None and is_shared:
            dataset = dataset.collate(collator)
        with errors_from(root.where):
            _try_batches(dataset)
        return dataset

    def _alone(self, node: Node, dataset: DatasetView) -> DatasetView:
        _check_filled(node, dataset)
        ratio = node.options.get("ratio", 1)
        name = "" if node.children else node.name  # A mix's corpora keep their names.
        return ConcatDataset({name: dataset}, ratio, seed=self._seed)

    def _mixed(self, node: Node, corpora: Iterator[DatasetView]) -> DatasetView:
        members = {k: self._mixed(child, corpora) for k, child in node.children.items()}
        options = {key: node.options[key] for key in WEIGHT_KEYS if key in node.options}
        if not members:
            rows = next(corpora)
            if not options or (
                rows.traits.rows_vary and len(rows) == options["epoch_size"]
            ):
                return rows
            members = {"": rows}  # A window on one corpus, which keeps its name.
        for child, member in zip(
            node.children.values(), members.values(), strict=False
        ):
            if not is_weighted(node):
                _check_filled(child, member)
        shares = [child.options for child in node.children.values()]
        with errors_from(node.context):
            if not is_weighted(node):
                ratios = [share.get("ratio", 1) for share in shares]
                return ConcatDataset(members, ratios, **self._mixing)
            weights = [share["weight"] for share in shares if "weight" in share]
            options["schedule_by"] = node.options.get("schedule_by", "epochs")
            return MixedDataset(members, weights or None, **self._mixing, **options)


def _unmapped(rows: DatasetView, kept: set[Transform]) -> DatasetView:
    """Return the same rows with only the ``kept`` maps."""
    if _transforms(rows) <= kept or not isinstance(rows, Wrapper):
        return rows
    is_step = isinstance(rows, Transformed) and rows.transform not in kept
    if is_step or isinstance(rows, Facade):
        return _unmapped(rows.inner, kept)
    return rebuilt(rows, lambda child: _unmapped(child, kept))


def _switched_off(node: Node) -> Iterator[Node]:
    """Yield the nodes that a ratio or a weight of 0 keeps out of every epoch."""
    share = node.options.get("ratio", node.options.get("weight", 1))
    if not any(share.values() if isinstance(share, dict) else [share]):
        yield from node.walk()
    for child in node.children.values():
        yield from _switched_off(child)


def _transforms(rows: DatasetView) -> set[Transform]:
    return {v.transform for v in rows.descendants() if isinstance(v, Transformed)}


def _check_filled(node: Node, rows: DatasetView) -> None:
    ratio = node.options.get("ratio", 1)
    if ratio and not len(rows):
        drops = ", ".join(f"{d.reason} dropped {d.rows:,}" for d in rows.drops(1))
        raise ValueError(
            f"{node.context} is empty{f' ({drops})' if drops else ''}. Check its data, "
            "slice and filter, or give it `ratio: 0`"
        )


def _try_batches(dataset: DatasetView) -> None:
    """Collate a row of each corpus with one of the first, to fail before training."""
    first: list[Any] = []
    names: list[str] = []
    corpora = dataset.corpora
    collators = getattr(dataset.collator, "each", [dataset.collator] * len(corpora))
    for (name, corpus), collator in zip(corpora.items(), collators, strict=True):
        if not len(corpus) or not corpus.supports_fetch_outside_dataloader:
            continue
        if dataset.traits.one_corpus:
            first, names = [], []
        names = [*names[:1], name]
        try:
            with seeded(0):
                samples = [*first, *corpus.fetch(np.zeros(1, np.int64), 1)]
                first = samples[:1]
                if collator is not None:
                    collator(samples)
        except Exception as error:
            which = " and ".join(map(repr, names))
            raise explained(
                error, f"cannot make a batch from corpus {which}"
            ) from error
