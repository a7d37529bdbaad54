"""Mixing a split's finished corpora as its nodes say."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from fairseq_ext.core.errors import errors_from, explained
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.budget import with_budget
from fairseq_ext.datasets.concat import ConcatDataset
from fairseq_ext.datasets.weighted import MixedDataset
from fairseq_ext.recipe.building.schema import BuildInputs
from fairseq_ext.recipe.nodes import MixNode, Node
from fairseq_ext.samples.seeding import seeded


def mix_split(
    root: Node, corpora: Iterator[DatasetView], inputs: BuildInputs
) -> DatasetView:
    """Return the mix of a split. ``corpora`` are in the order of ``root.corpora()``."""
    budgeted = [node for node in root.corpora() if node.max_tokens]
    if budgeted and len(root.corpora()) > 1 and not inputs.one_corpus_batches:
        raise ValueError(
            f"{budgeted[0].line_of('max_tokens')}: `max_tokens` is the budget of one "
            "corpus's batches, so it needs --one-corpus-batches"
        )
    dataset = _mix(root, corpora, inputs)
    if root.children and not root.has("ratio"):
        return dataset
    _check_not_empty(root, dataset)
    name = "" if root.children else root.name  # A mix's corpora keep their names.
    return ConcatDataset({name: dataset}, root.ratio, seed=inputs.seed)


def _mix(
    node: Node, corpora: Iterator[DatasetView], inputs: BuildInputs
) -> DatasetView:
    options: dict[str, Any] = {
        "seed": inputs.seed,
        "one_corpus_batches": inputs.one_corpus_batches,
    }
    if not isinstance(node, MixNode):
        rows = next(corpora)
        if node.max_tokens:
            rows = with_budget(as_corpus(rows), node.max_tokens)
        is_stream = rows.traits.rows_vary and len(rows) == node.epoch_size
        if node.epoch_size is None or is_stream:
            return rows
        with errors_from(node.context):  # A mix of one corpus, which keeps its name.
            return MixedDataset({"": rows}, epoch_size=node.epoch_size, **options)

    children = node.children
    members = {key: _mix(child, corpora, inputs) for key, child in children.items()}
    if not node.is_weighted:
        for key, child in children.items():
            _check_not_empty(child, members[key])
        ratios = [child.ratio for child in children.values()]
        with errors_from(node.context):
            return ConcatDataset(members, ratios, **options)
    weights = [child.weight for child in children.values() if child.has("weight")]
    with errors_from(node.context):
        return MixedDataset(
            members,
            weights or None,
            weight_by=node.weight_by,
            temperature=node.temperature,
            max_passes=node.max_passes,
            epoch_size=node.epoch_size,
            schedule_by=node.schedule_by,
            adapt=node.adapt,
            **options,
        )


def _check_not_empty(node: Node, rows: DatasetView) -> None:
    if node.ratio and not len(rows):
        drops = ", ".join(f"{d.reason} dropped {d.rows:,}" for d in rows.drops(1))
        raise ValueError(
            f"{node.context} is empty{f' ({drops})' if drops else ''}. Check its data, "
            "slice and filter, or give it `ratio: 0`"
        )


def check_batches(dataset: DatasetView) -> None:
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
