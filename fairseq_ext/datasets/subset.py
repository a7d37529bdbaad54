"""A slice of a dataset."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.permutation import permute
from fairseq_ext.core.rules import exact, flag
from fairseq_ext.corpus.routed import Wrapper
from fairseq_ext.datasets.combine.join_limits import joining_only_kept


class SubsetDataset(Wrapper):
    """Rows ``start`` to ``stop``, or those at ``indices``.

    Integers are rows (negative ones from the end) and decimals are fractions. With
    ``shuffle`` the slice is taken from one fixed shuffle, so slices with the same
    ``seed`` that meet at a point never share a row.

    Example:
        >>> list(SubsetDataset(range(10), 0.8))
        [8, 9]
    """

    commutes = False
    drop_reason = (
        None  # The user chose the slice, so the rest is not logged as dropped.
    )
    with_children = Wrapper.copy_with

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
        super().__init__(dataset)
        self._table = None
        self._whole = len(self.inner)
        if indices is not None:
            self._table = StoredArray(self.inner._checked(indices))
            self._whole = len(self._table.array)
        self._start = _position(start, 0, self._whole, "start")
        self._stop = _position(stop, self._whole, self._whole, "stop")
        if self._start > self._stop:
            raise ValueError(
                f"the slice starts at row {self._start:,}, after it stops at row "
                f"{self._stop:,}"
            )
        self._key = key_of("slice", seed) if flag(shuffle, "shuffle") else None
        self._adopt([joining_only_kept(self)])

    def __len__(self) -> int:
        return self._stop - self._start

    def rows(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self.route(indices, epoch)[1]

    def route(self, indices: np.ndarray, epoch: int) -> tuple[int, np.ndarray]:
        rows = indices + self._start
        if self._key is not None:
            rows = permute(rows, self._whole, self._key)
        return 0, rows if self._table is None else self._table.array.take(rows)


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
