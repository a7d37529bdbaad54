"""Maps that add, truncate or exchange tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.core.rules import count
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.samples.rows import Rows, Samples, as_rows
from fairseq_ext.transforms.field import FieldTransform

_T = TypeVar("_T")


class Prepend(FieldTransform):
    """Puts one token id, or several, before each row."""

    def __init__(self, tokens: int | Sequence[int], *, field: str = "source") -> None:
        super().__init__(field)
        listed = tokens if isinstance(tokens, Sequence) else [tokens]
        self.tokens = [count(token, "a token id", least=0) for token in listed]

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        return lengths + len(self.tokens)

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        for token in reversed(self.tokens):
            tokens = tokens.insert(0, token)
        return tokens


class Append(Prepend):
    """Puts token ids at the end of each row: before ``eos``, unless that is None."""

    def __init__(
        self, tokens: int | Sequence[int], *, field: str = "source", eos: int | None = 2
    ) -> None:
        super().__init__(tokens, field=field)
        self.eos = eos

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        ends = tokens.lengths
        if self.eos is not None:
            ends = ends - tokens.ends_with(self.eos)
        for token in reversed(self.tokens):
            tokens = tokens.insert(ends, token)
        return tokens


class Truncate(FieldTransform):
    """Keeps ``max_length`` tokens of a row. One that ended in ``eos`` still does.

    Args:
        keep: Whether the tokens at the row's "start" stay, or those at its "end".
    """

    def __init__(
        self,
        max_length: int,
        *,
        field: str = "source",
        eos: int | None = 2,
        keep: str = "start",
    ) -> None:
        super().__init__(field)
        if keep not in ("start", "end"):
            raise ValueError(f"keep must be 'start' or 'end', not {keep!r}")
        self.keep = keep
        self.max_length, self.eos = count(max_length, "max_length"), eos

    def would_cut(self, lengths: Lengths) -> np.ndarray:
        # Truncating a joined source would leave target sentences that it lacks.
        return lengths[self.name_in(lengths)] > self.max_length

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        return np.minimum(lengths, self.max_length)

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        long = tokens.lengths > self.max_length
        if not long.any():
            return tokens
        lengths = self.longest(tokens.lengths)
        if self.keep == "end":
            starts = tokens.starts + (tokens.lengths - lengths)
            return Ragged(tokens.data, lengths, starts)
        kept = Ragged(tokens.data, lengths, tokens.starts).packed()
        if self.eos is not None:
            closed = kept.starts[long & tokens.ends_with(self.eos)]
            kept.data[closed + (self.max_length - 1)] = self.eos
        return kept


class Swap(Transform):
    """Exchanges source and target."""

    swaps_sides = True

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        return Rows(_swapped(as_rows(samples).columns)) if len(samples) else samples

    def max_lengths(self, lengths: Lengths) -> Lengths:
        return _swapped(lengths)


def _swapped(fields: dict[str, _T]) -> dict[str, _T]:
    if "source" not in fields or "target" not in fields:
        raise ValueError(
            f"swap needs a source and a target, but the fields are {', '.join(fields)}"
        )
    return {**fields, "source": fields["target"], "target": fields["source"]}
