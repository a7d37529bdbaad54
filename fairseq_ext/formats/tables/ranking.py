"""Ranking the rows of a table by one column, for ``top`` and ``bottom``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.numbers import CellError, Notation
from fairseq_ext.formats.origin import Origin
from fairseq_ext.formats.tables.conditions import Ranks, numbers_in
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.tables.parts import TablePart

#: The one field of the parts that a ``RankedColumn`` is given.
RANKED = "value"


class RankedColumn:
    """One column of all of a table's files. It is sorted only if a rank is asked for.

    Args:
        parts: For each file, that column as text.
    """

    def __init__(
        self,
        name: ColumnName,
        files: Sequence[Path],
        parts: Sequence[TablePart],
        decimal: str | None,
    ) -> None:
        self._name, self._files, self._parts = name, files, parts
        self._decimal = decimal
        self._starts = offsets_of([part.notes.rows_in_file for part in parts])
        self.entries = [part.folder.name for part in parts]

    def ranks(self, number: int) -> Ranks:
        """Return the ranks of all rows of one file."""
        return self._all_ranks.take(slice(*self._starts[number : number + 2]))

    @cached_property
    def _all_ranks(self) -> Ranks:
        found = [self._values(number) for number in range(len(self._parts))]
        # Backwards, so that a stable sort puts the first of equal values highest.
        positions, values = (
            np.concatenate(own)[::-1] for own in zip(*found, strict=True)
        )
        ranks = np.full(self._starts[-1], -1)
        ranks[positions[values.argsort(kind="stable")]] = np.arange(len(positions))
        return Ranks(ranks, len(positions))

    def _values(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of a file's rows that have a value, and those values."""
        part = self._parts[number]
        notation = Notation(self._decimal, part.notes.delimiter)
        cells = part.table[RANKED].combine_chunks()
        try:
            values, known = numbers_in(cells, notation, strict=True)
        except CellError as error:
            lines, units = [part.folder / "lines"], [part.notes.unit]
            origin = Origin(
                [self._files[number]], [len(part)], lines=lines, units=units
            )
            where = f"{origin(error.row)}, column {self._name!r}"
            raise ValueError(f"{where}: {error}") from None
        return self._starts[number] + part.positions[known], values[known]
