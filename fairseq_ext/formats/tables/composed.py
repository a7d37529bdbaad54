"""Fields of text that are made from other cells, such as those of several columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fairseq_ext.formats.tables.features import ColumnName, Feature, ImageFeature
from fairseq_ext.formats.tables.reading import Batch, Reading


@dataclass(init=False)
class ComposedFeature(Feature):
    """A field that ``compose`` makes from the columns of ``parts``.

    ``column`` is its name in messages. A row may lack any part that has another name.
    """

    parts: tuple[Feature, ...]

    def __init__(self, column: ColumnName, parts: Sequence[Feature]) -> None:
        super().__init__(column, str)
        self.parts = tuple(parts)

    def compose(self, batch: Batch) -> tuple[pa.Array, dict[int, str]]:
        """Return each row's text, null if it is missing, and each bad row's fault."""
        raise NotImplementedError


def parts_of(feature: Feature | ImageFeature) -> Sequence[Feature | ImageFeature]:
    """Return the features whose columns must be read from the file."""
    return feature.parts if isinstance(feature, ComposedFeature) else [feature]


def with_composed(
    batch: Batch, feature: ComposedFeature, kept: np.ndarray, reading: Reading
) -> Batch:
    """Return the batch with the feature's column. Bad rows are cleared in ``kept``."""
    column, (cells, faults) = feature.column, feature.compose(batch)
    for row in sorted(faults):
        if kept[row]:
            where = f"{reading.at(batch.lines[row])}, column {column!r}"
            reading.reject(f"{where}: {faults[row]}")
            kept[row] = False
    nested = {name: rows for name, rows in batch.nested.items() if name != column}
    return batch._replace(columns={**batch.columns, column: cells}, nested=nested)
