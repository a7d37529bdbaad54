"""A slice of a dataset."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.rules import exact, flag
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import sized_corpus
from fairseq_ext.corpus.rows import Listed, Stretch


class SubsetDataset(Composed):
    """Rows ``start`` to ``stop``, or those at ``indices``.

    Integers are rows (negative ones from the end) and decimals are fractions. With
    ``shuffle`` the slice is taken from one fixed shuffle, so slices with the same
    ``seed`` that meet at a point never share a row.

    Example:
        >>> list(SubsetDataset(range(10), 0.8))
        [8, 9]
    """

    def __init__(
        self,
        dataset: Any,
        start: float | None = None,
        stop: float | None = None,
        *,
        indices: Iterable[int] | None = None,
        shuffle: bool = False,
        seed: int = 1,
    ) -> None:
        corpus = sized_corpus(dataset)
        if indices is not None:
            corpus = corpus.narrowed(Listed(corpus._checked(indices)))
        if indices is None or (start, stop, shuffle) != (None, None, False):
            corpus = corpus.narrowed(
                stretch_of(len(corpus), start, stop, shuffle, seed)
            )
        super().__init__(corpus)


def stretch_of(
    rows: int,
    start: float | None = None,
    stop: float | None = None,
    shuffle: bool = False,
    seed: int = 1,
) -> Stretch:
    """Return the slice that these arguments of ``SubsetDataset`` take of some rows."""
    first, last = (
        _position(start, 0, rows, "start"),
        _position(stop, rows, rows, "stop"),
    )
    if first > last:
        raise ValueError(
            f"the slice starts at row {first:,}, after it stops at row {last:,}"
        )
    key = key_of("slice", seed) if flag(shuffle, "shuffle") else None
    return Stretch(first, last - first, rows, key)


def _position(value: float | None, default: int, rows: int, what: str) -> int:
    """Turn ``start`` or ``stop``, a row or a fraction of ``rows``, into a row."""
    if value is None:
        return default
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        position = int(value) + rows if int(value) < 0 else int(value)
    else:
        fraction = exact(value, f"a slice's {what}")
        position = math.floor(fraction * rows) if fraction <= 1 else -1
    if not 0 <= position <= rows:
        raise ValueError(
            f"a slice's {what} of {value} lies outside the {rows:,} rows. Give a "
            "number of rows, or a fraction from 0.0 to 1.0"
        )
    return position
