"""From rows that are dicts, as JSON and TMX give them, to columns."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fairseq_ext.formats.tables.columns import (
    TEXT,
    Batch,
    Reading,
    dotted_names,
    find_column,
    path_to,
    roomy,
)
from fairseq_ext.formats.tables.features import ColumnName

#: The line where a row starts, and the row.
Row = tuple[int, dict[str, Any]]


class Columns:
    """The wanted columns of a file whose first row is ``top``.

    Attributes:
        names: The name that each is looked up by.
        paths: The keys that lead to each in the first row, if it is there.
    """

    def __init__(self, reading: Reading, top: Row) -> None:
        self._reading, self._top = reading, top
        keys, where = list(top[1]), reading.at(top[0])
        self.names = {
            column: column
            if isinstance(column, str)
            else keys[find_column(column, keys, where)]
            for column in reading.columns(keys)
        }
        self.paths = {c: path_to(name, top[1]) for c, name in self.names.items()}
        # A name that the first row lacks may be an optional one.
        self._unseen = [column for column, path in self.paths.items() if not path]

    def batch(self, rows: Sequence[Row]) -> Batch:
        """A column wanted as text, or whose values have no type in common, is text."""
        columns, untyped, reading = {}, set(), self._reading
        for column, name in self.names.items():
            values = [
                row[name] if name in row else value_at(name, row) for _, row in rows
            ]
            if not {int, float}.isdisjoint(map(type, values)):
                untyped.add(column)
            columns[column] = (_text if column in reading.as_text else _typed)(values)
        self._unseen = [c for c in self._unseen if columns[c].null_count == len(rows)]
        if not (reading.tested or reading.skips_bad_rows):
            self._refuse(c for c in self._unseen if c not in reading.optional)
        return Batch(columns, np.array([line for line, _ in rows], np.int64), untyped)

    def finish(self) -> None:
        """Raise if no row has had a value in one of the columns."""
        self._refuse(self._unseen)

    def _refuse(self, columns: Iterable[ColumnName]) -> None:
        line, row = self._top
        for column in columns:
            find_column(column, list(dotted_names(row)), self._reading.at(line))


def batches_of(reading: Reading, groups: Iterable[list[Row]]) -> Iterator[Batch]:
    columns = None
    for rows in filter(None, groups):
        columns = columns or Columns(reading, rows[0])
        yield columns.batch(rows)
    if columns is None:
        raise reading.empty()
    columns.finish()


def value_at(name: str, row: dict[str, Any]) -> Any:
    value: Any = row
    path = path_to(name, row)
    for key in path or ():
        value = value[key]
    return value if path else None


def _text(values: list[Any]) -> pa.Array:
    texts = [
        v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for v in values
    ]
    return pa.array(texts, TEXT)


def _typed(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and kinds != {int, float}:
        return _text(values)
    try:
        cells = pa.array(values)
        return cells.cast(roomy(cells.type))
    except (pa.ArrowException, OverflowError):
        return _text(values)
