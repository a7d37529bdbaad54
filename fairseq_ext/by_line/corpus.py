"""One corpus of a recipe as a model is to see it: clean, and in its files' order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fairseq_ext.by_line.choosing import deciding_nodes
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.errors import errors_from
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.rows import Listed
from fairseq_ext.recipe.building.builder import RecipeBuilder
from fairseq_ext.recipe.building.file_lines import FileLines
from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.resume.describing import data_hash

# A section has a 64th of the rows, so that shards get like shares, within these bounds:
# enough rows to batch by length, and few enough to hold in memory.
_SECTIONS, _LEAST_ROWS, _MOST_ROWS = 64, 1024, 8192


class LinedCorpus:
    """The rows that training would keep of a corpus, divided into sections.

    A section is batched by itself and depends on no shard, so the number of shards
    changes no result.

    Args:
        root: The corpus's split.
        name: The corpus's name in it.
    """

    def __init__(self, schema: Schema, split: str, root: Node, name: str) -> None:
        deciding = deciding_nodes(root, name)
        # `exclude` tells its rows apart by the names of all the split's corpora.
        if not any(node.filter.exclude for node in deciding.walk()):
            root = deciding
        corpora = RecipeBuilder(schema).corpora(split, root)
        [self.built] = (corpus for corpus in corpora if corpus.node.name == name)
        self.split, rows = split, self.built.rows
        choices = [choice.rows_key for choice in rows.rows]
        #: Changes with the rows, and with what the recipe does to them.
        self.key = digest(root.describe(), data_hash(rows), choices)
        self._kept = Corpus(rows.source, rows.rows)
        if any(node.slice and node.slice.shuffle for node in root.walk()):
            in_order = np.sort(rows.source_rows(np.arange(len(rows))))
            self._kept = Corpus(rows.source, (Listed(in_order),))
        reader = TextReader(type(schema), schema.pair, split)
        with errors_from(self.built.node.context):
            self._lines = FileLines(reader, replace(self.built, rows=self._kept))
        self.line_count = self._lines.count
        size = np.clip(len(rows) // _SECTIONS, _LEAST_ROWS, _MOST_ROWS)
        # Equal in size, so that the last one does not have just a row or two.
        count = -(-len(rows) // int(size))
        self._bounds = np.arange(count + 1) * len(rows) // max(count, 1)

        original = self.built.original
        #: Its rows before ``augment`` and ``sampling``. Slices number them alike.
        self.source = rows.source
        if original and original.unsampled:
            self.source = original.unsampled().source
        elif original and self.built.node.augment:
            self.source = original.rows.source

    def bounds_of(self, shard: int, shards: int) -> list[int]:
        """Return the row at which each of a shard's sections begins, and their end."""
        sections = len(self._bounds) - 1
        first, last = (sections * n // shards for n in (shard, shard + 1))
        return list(self._bounds[first : last + 1].tolist())

    def lines_before(self, row: int) -> int:
        """Return the number of the files' lines that come before a kept row."""
        if row == len(self._kept):
            return self.line_count
        return int(self._lines.of(np.array([row]))[0])

    def sections(self, bounds: list[int]) -> Iterator[tuple[RecipeCorpus, np.ndarray]]:
        """Yield each section's rows, after all maps but noise, and their lines."""
        transforms = [step.transform for step in self.built.rows.steps]
        for start, stop in itertools.pairwise(bounds):
            indices = np.arange(start, stop)
            chosen = Listed(self._kept.source_rows(indices), keep=False)
            rows = Corpus(self.source, (chosen,))
            for transform in transforms:
                rows = rows.mapped(transform) if transform.seed is None else rows
            yield replace(self.built, rows=rows), self._lines.of(indices)
