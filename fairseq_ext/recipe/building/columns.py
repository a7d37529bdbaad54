"""``columns``: a table beside a corpus, for ``where`` and ``slice: {by}``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fairseq_ext.corpus.sources.records import Feature, RecordDataset
from fairseq_ext.formats.tables.column_names import bare
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.nodes import Columns, Node, RecordsNode, StoredNode

_FIELD = "cell"


def _opened(
    columns: Columns, column: ColumnName, tests: Mapping[ColumnName, Any] | None = None
) -> RecordDataset:
    """Read a column as text. A blank line is a row that has no values."""
    return RecordDataset(
        columns.paths,
        {_FIELD: Feature(column, str, default="")},
        where=tests,
        **{"header": True, **columns.set_keys(lambda key: key.for_table)},
        keeps_blank_rows=True,
    )


def is_in_columns(node: Node, column: ColumnName) -> bool:
    """Say whether a name stands for one of ``columns``, and not a table's own."""
    if not isinstance(node, StoredNode) or node.columns is None:
        return False
    if not isinstance(node, RecordsNode):
        return True
    if isinstance(column, int):
        return node.columns.header is False
    names = _opened(node.columns, 0).notes[0].names
    return not {bare(column), bare(column.split(".")[0])}.isdisjoint(map(bare, names))


def tests_of(node: StoredNode, *, in_columns: bool) -> dict[ColumnName, Any]:
    """Return the tests of ``where`` that are of ``columns``, or else the others."""
    tests = (node.conditions or {}).items()
    return {c: test for c, test in tests if is_in_columns(node, c) == in_columns}


def matching_lines(node: StoredNode, columns: Columns, lines: int) -> np.ndarray:
    """Mark those of a corpus's ``lines`` whose ``columns`` pass ``where``."""
    tests = tests_of(node, in_columns=True)
    table = _opened(columns, next(iter(tests), 0), tests)
    _check_length(table, lines)
    positions = table.positions(np.arange(len(table)))
    matches = np.zeros(lines, bool)
    matches[positions[positions < lines]] = True
    return matches


def column_text(columns: Columns, name: str, lines: int) -> Sequence[Text]:
    """Return a column's cells, one for each of the corpus's ``lines``."""
    table = _opened(columns, name)
    _check_length(table, lines)
    return table.texts(_FIELD)


def _check_length(table: RecordDataset, lines: int) -> None:
    rows = table.rows_in_files
    # An editor may have added blank lines after the last row.
    if lines not in (rows, rows - table.notes[-1].empty_last_lines):
        more = " with the files after it" * (len(table.files) > 1)
        raise ValueError(
            f"`columns` needs a row for each line of the corpus, but {table.files[0]}"
            f"{more} has {rows:,} rows, and the corpus has {lines:,} lines. A header "
            "is no row, and a blank line is one. Make the table again from these files"
        )
