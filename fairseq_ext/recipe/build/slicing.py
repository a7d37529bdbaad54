"""Going up a split's tree, and taking each node's slice of the corpora below it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fairseq_ext.core.errors import errors_from
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.subset import SubsetDataset
from fairseq_ext.recipe.build.schema import Corpus
from fairseq_ext.recipe.nodes import Node, Slice


class Slicer:
    """Returns the corpora below a node, with only the rows that the slices leave.

    Args:
        open_corpus: Opens the corpus of a leaf.
        after_slice: Applies a node's other keys to its corpora, before the slice of
            the node above. By default nothing is done.
    """

    def __init__(
        self,
        open_corpus: Callable[[Node], Corpus],
        after_slice: Callable[[list[Corpus], Node], list[Corpus]] | None = None,
    ) -> None:
        self._open_corpus, self._after_slice = open_corpus, after_slice
        # Equal slices of one dataset are one object, so that later steps can share it.
        self._slices: dict[tuple[DatasetView, str], DatasetView] = {}

    def corpora(self, node: Node) -> list[Corpus]:
        corpora = [c for child in node.children.values() for c in self.corpora(child)]
        with errors_from(node.context):
            corpora = corpora or [self._open_corpus(node)]
            if node.slice:
                parts = self._slice([corpus.rows for corpus in corpora], node.slice)
                pairs = zip(corpora, parts, strict=True)
                corpora = [replace(corpus, rows=rows) for corpus, rows in pairs]
            return self._after_slice(corpora, node) if self._after_slice else corpora

    def _slice(self, datasets: list[DatasetView], part: Slice) -> list[DatasetView]:
        """Slice the datasets as if laid end to end, and return what is left of each."""
        if len(datasets) == 1:
            key = datasets[0], repr(part)
            if key not in self._slices:
                self._slices[key] = SubsetDataset(datasets[0], **part.set_keys())
            return [self._slices[key]]
        sizes = [len(dataset) for dataset in datasets]
        whole = SubsetDataset(range(sum(sizes)), **part.set_keys())
        rows = np.sort(whole.rows(np.arange(len(whole)), 1))
        starts = np.cumsum([0, *sizes])
        kept = np.split(rows, rows.searchsorted(starts[1:-1]))
        return [
            SubsetDataset(dataset, indices=own - start)
            for dataset, own, start in zip(datasets, kept, starts, strict=False)
        ]
