"""The base of the maps that rewrite one field of tokens."""

from __future__ import annotations

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.datasets.combine.transformed import Transform
from fairseq_ext.samples.rows import Samples, as_rows, token_column


class FieldTransform(Transform):
    """Rewrites ``field``, or the whole sample if that is a bare tensor."""

    def __init__(self, field: str) -> None:
        self.field = field

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        raise NotImplementedError

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        """Return the field's greatest possible lengths afterwards."""
        return lengths

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        table = as_rows(samples)
        tokens = self.rewrite(token_column(table, self.field), rows, key)
        return table.of(tokens) if table.bare else table.replace(self.field, tokens)

    def _name_in(self, lengths: Lengths) -> str:
        if self.field not in lengths and len(lengths) > 1:
            raise ValueError(
                f"{type(self).__name__} works on field {self.field!r}, but the fields "
                f"are {', '.join(lengths)}"
            )
        return self.field if self.field in lengths else next(iter(lengths))

    def max_lengths(self, lengths: Lengths) -> Lengths:
        name = self._name_in(lengths)
        return {**lengths, name: self.longest(lengths[name])}
