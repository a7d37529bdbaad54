"""Going up a split's tree, and taking each node's slice of the corpora below it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.lengths import blocks
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.rows import Choice, Listed
from fairseq_ext.datasets.subset import stretch_of
from fairseq_ext.recipe.building.columns import matching_lines
from fairseq_ext.recipe.building.file_lines import FileLines
from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.building.slice_hashes import by_hash, row_hashes
from fairseq_ext.recipe.nodes import Node, Slice, StoredNode

AfterSlice = Callable[[list[RecipeCorpus], Node], list[RecipeCorpus]]


class Slicer:
    """Returns the corpora below a node, less the rows that slices and ``columns`` drop.

    Args:
        open_corpus: Opens the corpus of a leaf.
        after_slice: Applies a node's other keys to its corpora, before the slice of
            the node above. By default nothing is done.
    """

    def __init__(
        self,
        open_corpus: Callable[[Node], RecipeCorpus],
        reader: TextReader,
        after_slice: AfterSlice | None = None,
    ) -> None:
        self._open_corpus, self._reader = open_corpus, reader
        self._after_slice = after_slice
        # Equal slices of one corpus are one object, so that later steps can share it.
        self._slices: dict[tuple[Corpus, str], Corpus] = {}

    def corpora(self, node: Node) -> list[RecipeCorpus]:
        corpora = [c for child in node.children.values() for c in self.corpora(child)]
        with errors_from(node.context):
            corpora = corpora or [self._open_corpus(node)]
            if node.slice:
                pairs = zip(corpora, self._sliced(corpora, node.slice), strict=True)
                corpora = [replace(corpus, rows=rows) for corpus, rows in pairs]
            if not node.children:
                # After the slice, which must stay the one that validation leaves.
                corpora = list(map(self._matching, corpora))
            return self._after_slice(corpora, node) if self._after_slice else corpora

    def _matching(self, corpus: RecipeCorpus) -> RecipeCorpus:
        """Drop the rows whose ``columns`` do not pass ``where``."""
        node, rows = corpus.node, corpus.rows
        if not isinstance(node, StoredNode) or node.columns is None or not len(rows):
            return corpus
        lines = FileLines(self._reader, corpus)
        matches = matching_lines(node, node.columns, lines.count)
        dropped = [part[~matches[lines.of(part)]] for part in blocks(0, len(rows))]
        return replace(corpus, rows=rows.without(np.concatenate(dropped), "where"))

    def _sliced(self, corpora: list[RecipeCorpus], part: Slice) -> list[Corpus]:
        """Slice the corpora as if laid end to end, and return what is left of each."""
        if len(corpora) == 1 or part.by is not None:
            return [self._one_sliced(corpus, part) for corpus in corpora]
        starts = np.cumsum([0, *(len(corpus.rows) for corpus in corpora)])
        whole = stretch_of(int(starts[-1]), **part.set_keys())
        rows = np.sort(whole.take_all())
        kept = np.split(rows, rows.searchsorted(starts[1:-1]))
        return [
            corpus.rows.narrowed(Listed(own - start))
            for corpus, own, start in zip(corpora, kept, starts, strict=False)
        ]

    def _one_sliced(self, corpus: RecipeCorpus, part: Slice) -> Corpus:
        key, size = (corpus.rows, repr(part)), len(corpus.rows)
        if key not in self._slices:
            choice: Choice
            if part.by is None:
                choice = stretch_of(size, **part.set_keys())
            else:
                choice = by_hash(row_hashes(self._reader, corpus, part.by), size, part)
            self._slices[key] = corpus.rows.narrowed(choice)
        return self._slices[key]
