"""A field of text that lists several columns."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.formats.numbers import CellError
from fairseq_ext.formats.tables.cell_types import (
    TEXT,
    NestedValueError,
    as_text,
    without_nan,
)
from fairseq_ext.formats.tables.composed import ComposedFeature
from fairseq_ext.formats.tables.features import ColumnName, Feature
from fairseq_ext.formats.tables.reading import Batch


class JoinedColumns(ComposedFeature):
    """The cells that are not empty, with a line break between them.

    A row may lack some of the columns. If it lacks all, its value is missing.
    """

    def __init__(self, columns: Sequence[ColumnName]) -> None:
        parts = [Feature(column, str) for column in columns]
        super().__init__(" + ".join(map(str, columns)), parts)

    def compose(self, batch: Batch) -> tuple[pa.Array, dict[int, str]]:
        joined, faults = pa.nulls(len(batch.lines), TEXT), {}
        for column in (part.column for part in self.parts):
            try:
                cells = as_text(without_nan(batch.columns[column]))
            except CellError as error:  # The column's type is at fault, in every row.
                fault = str(error)
                if isinstance(error, NestedValueError):
                    fault = error.advice(column)
                return joined, dict.fromkeys(range(len(joined)), fault)
            for row in np.flatnonzero(batch.nested.get(column, False)).tolist():
                value = json.loads(cells[row].as_py())
                faults[row] = NestedValueError(row, value).advice(column)
            joined = _with_line(joined, cells)
        return joined, faults


def _with_line(before: pa.Array, after: pa.Array) -> pa.Array:
    first, second = before.fill_null(""), after.fill_null("")
    has_both = pc.and_(pc.not_equal(first, ""), pc.not_equal(second, ""))
    between = pc.if_else(has_both, "\n", "").cast(TEXT)
    both = pc.binary_join_element_wise(first, second, between)
    return pc.if_else(pc.and_(before.is_null(), after.is_null()), None, both)
