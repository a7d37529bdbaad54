"""The bases of the maps that change one field."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.samples.rows import Samples, as_rows, token_column

#: Tokens that are read at a time to find their lengths after noise.
_COUNTED_TOKENS = 1 << 17


class OneField(Transform):
    """Changes ``field``, or the whole sample if that is a bare tensor."""

    def __init__(self, field: str) -> None:
        self.field = field

    def name_in(self, lengths: Lengths) -> str:
        """Return the key of ``lengths`` that stands for this field."""
        if self.field not in lengths and len(lengths) > 1:
            raise ValueError(
                f"{type(self).__name__} works on field {self.field!r}, but the fields "
                f"are {', '.join(lengths)}"
            )
        return self.field if self.field in lengths else next(iter(lengths))


class FieldTransform(OneField):
    """Rewrites a field of tokens."""

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        """Return the new tokens. Noise must follow from ``key`` and ``rows``."""
        raise NotImplementedError

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        """Return the field's greatest possible lengths afterwards."""
        return lengths

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        table = as_rows(samples)
        tokens = self.rewrite(token_column(table, self.field), rows, key)
        return table.of(tokens) if table.bare else table.replace(self.field, tokens)

    def max_lengths(self, lengths: Lengths) -> Lengths:
        name = self.name_in(lengths)
        return {**lengths, name: self.longest(lengths[name])}

    def lengths(
        self, before: Lengths, mapped: Callable[[np.ndarray], Samples]
    ) -> Lengths:
        name = self.name_in(before)
        rows = len(before[name])
        if not (self.has_random_lengths and rows):
            return self.max_lengths(before)
        # Lengths that depend on the noise are found by applying it.
        pieces = min(rows, 1 + int(before[name].sum()) // _COUNTED_TOKENS)
        parts = map(mapped, np.array_split(np.arange(rows), pieces))
        kept = [token_column(as_rows(part), self.field).lengths for part in parts]
        return {**before, name: np.concatenate(kept)}
