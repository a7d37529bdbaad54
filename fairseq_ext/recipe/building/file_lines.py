"""Numbering rows as ``columns``, ``score`` and ``translate`` do."""

from __future__ import annotations

import numpy as np

from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import RecordsNode


class FileLines:
    """The lines of a corpus's files, laid end to end and counted from 0.

    A table's lines are its records, with those that ``where`` and ``bad_rows`` drop.
    """

    def __init__(self, reader: TextReader, corpus: RecipeCorpus) -> None:
        node, self._rows = corpus.node, corpus.rows
        self._table = reader.read(node).table if isinstance(node, RecordsNode) else None
        self.count = len(corpus.rows.source)
        if self._table is not None:
            self.count = sum(notes.rows_in_file for notes in self._table.notes)

    def of(self, indices: np.ndarray) -> np.ndarray:
        """Return the line of each of these rows of the corpus."""
        rows = self._rows.source_rows(indices)
        return rows if self._table is None else self._table.positions(rows)
