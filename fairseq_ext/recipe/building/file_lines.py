"""Numbering rows by their lines, for ``columns`` and for the commands that decode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.mix.record import Mix
from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import Node, RecordsNode


class FileLines:
    """The lines of a corpus's files, laid end to end and counted from 0.

    A table's lines are its records, with those that ``where`` and ``bad_rows`` drop.
    """

    def __init__(self, reader: TextReader, corpus: RecipeCorpus) -> None:
        node, self._rows, self.count = corpus.node, corpus.rows, len(corpus.rows.source)
        self._table: RecordDataset | None = None
        if isinstance(node, RecordsNode):
            self._table = reader.read(node).table
        if self._table is not None:
            self.count = self._table.rows_in_files

    def of(self, indices: np.ndarray) -> np.ndarray:
        """Return the line of each of these rows of the corpus."""
        rows = self._rows.source_rows(indices)
        return rows if self._table is None else self._table.positions(rows)


class MixLines:
    """The lines of all the corpora of a split's mix, laid end to end."""

    def __init__(
        self, reader: TextReader, corpora: Sequence[RecipeCorpus], mix: Mix
    ) -> None:
        by_source = {corpus.rows.source: corpus for corpus in corpora}
        self._mix, self._each = mix, []
        for rows in mix.children:
            # Lines that the task has packed into blocks are no longer a node's rows.
            blocks = RecipeCorpus(rows, Node(name="", where=""), None)
            corpus = replace(by_source.get(rows.source, blocks), rows=rows)
            self._each.append(FileLines(reader, corpus))
        self._starts = offsets_of([lines.count for lines in self._each])

    def of(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        parts, back = self._mix.parts(indices, epoch)
        lines = np.concatenate(
            [self._starts[n] + self._each[n].of(r) for n, r in parts]
        )
        return lines if back is None else lines[back]
