"""From rows that are dicts, as JSON and TMX give them, to columns."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from fairseq_ext.formats.tables.cell_types import TEXT, large_type
from fairseq_ext.formats.tables.column_names import dotted_names, find_column, locate
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.tables.reading import Batch, Batches, Reading

#: The line where a row starts, and the row.
Row = tuple[int, dict[str, object]]
#: Given a column that no row has, and the first row: raises if it knows the cause.
Diagnosis = Callable[[ColumnName, Row], None]


class SpelledFloat(float):
    """A JSON number with its spelling, so that 3.10 as text is not 3.1."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class Columns:
    """The wanted columns of a file whose first row is ``top``.

    Attributes:
        in_first_row: For each column, its path and its value in the first row, or
            None if that row lacks it.
    """

    def __init__(self, reading: Reading, top: Row, diagnose: Diagnosis) -> None:
        self._reading, self._top, self._diagnose = reading, top, diagnose
        keys, where = list(top[1]), reading.at(top[0])
        self._names = {
            column: column
            if isinstance(column, str)
            else keys[find_column(column, keys, where)]
            for column in reading.columns(keys)
        }
        self.in_first_row = {c: locate(name, top[1]) for c, name in self._names.items()}
        # A column that the first row lacks may be an optional one.
        self._unseen = [c for c, found in self.in_first_row.items() if not found]

    def batch(self, rows: Sequence[Row]) -> Batch:
        """Return the rows as columns, each in the type that its values share.

        A column is text if it is wanted as text, or if its values share no type.
        """
        columns, untyped, nested, reading = {}, set(), {}, self._reading
        for column, name in self._names.items():
            values = [row[name] if name in row else _at(name, row) for _, row in rows]
            types = set(map(type, values))
            if types & {int, float, SpelledFloat}:
                untyped.add(column)
            cells = None if column in reading.as_text else _typed(values, types)
            columns[column] = _text(values) if cells is None else cells
            if cells is None and types & {list, dict}:
                nested[column] = np.array([isinstance(v, (list, dict)) for v in values])
        self._unseen = [c for c in self._unseen if columns[c].null_count == len(rows)]
        if not (reading.tested or reading.skips_bad_rows):
            self._refuse(c for c in self._unseen if c not in reading.optional)
        lines = np.array([line for line, _ in rows], np.int64)
        return Batch(columns, lines, untyped, nested)

    def finish(self) -> None:
        """Raise if no row has had a value in one of the columns."""
        self._refuse(self._unseen)

    def _refuse(self, columns: Iterable[ColumnName]) -> None:
        line, row = self._top
        for column in columns:
            self._diagnose(column, self._top)
            find_column(column, list(dotted_names(row)), self._reading.at(line))


def batches_of(
    reading: Reading, groups: Iterable[list[Row]], diagnose: Diagnosis
) -> Batches:
    """Yield a batch for each group of rows."""
    columns = None
    for rows in filter(None, groups):
        columns = columns or Columns(reading, rows[0], diagnose)
        yield columns.batch(rows)
    if columns is None:
        raise reading.empty()
    columns.finish()


def _at(name: str, row: dict[str, object]) -> object:
    found = locate(name, row)
    return found[1] if found else None


def _text(values: list[object]) -> pa.Array:
    texts = [v if v is None or isinstance(v, str) else _spelling(v) for v in values]
    return pa.array(texts, TEXT)


def _spelling(value: object) -> str | None:
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, float) and math.isnan(value):
        return None  # This is how pandas marks a missing text.
    return json.dumps(value, ensure_ascii=False)


def _typed(values: list[object], types: set[type]) -> pa.Array | None:
    """Return the values in one Arrow type, or None if there is none for them all."""
    types = types - {type(None)}
    if len(types) > 1 and not types <= {int, float, SpelledFloat}:
        return None
    try:
        cells = pa.array(values)
        return cells.cast(large_type(cells.type))
    except (pa.ArrowException, OverflowError):
        return None
