"""The ways in which a corpus narrows its rows. Only a list of rows takes memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.fingerprint import digest, hash_array
from fairseq_ext.core.permutation import permute
from fairseq_ext.corpus.contract import Drop
from fairseq_ext.corpus.lineage import NO_ROWS
from fairseq_ext.corpus.routed import count_dropped
from fairseq_ext.corpus.view import DatasetView


class Choice:
    """Some of the rows that a corpus had until then."""

    #: Why the other rows are gone. None if the user chose the rows, as by a slice.
    reason: str | None = None
    size: int

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the numbers that some of the chosen rows had before."""
        raise NotImplementedError

    def take_all(self) -> np.ndarray:
        """Return the numbers that all the chosen rows had before."""
        return self.take(np.arange(self.size))

    @cached_property
    def rows_key(self) -> str:
        """A cache key that changes whenever ``take`` would give other rows."""
        raise NotImplementedError

    def dropped(self) -> np.ndarray:
        """Return the rows that count as dropped, by the numbers that they had."""
        return NO_ROWS

    @cached_property
    def counts(self) -> list[tuple[int, Drop]]:
        """The dropped rows and their tokens, by corpus."""
        return []


@dataclass(eq=False)
class Stretch(Choice):
    """``size`` rows from ``start`` on; with ``key``, of a permutation of ``whole``."""

    start: int
    size: int
    whole: int
    key: int | None

    def take(self, indices: np.ndarray) -> np.ndarray:
        rows = indices + self.start
        return rows if self.key is None else permute(rows, self.whole, self.key)

    @cached_property
    def rows_key(self) -> str:
        return digest("stretch", repr(self))


class Listed(Choice):
    """The rows of a list, which may repeat."""

    def __init__(self, rows: np.ndarray, *, keep: bool = True) -> None:
        self._rows, self.size = StoredArray(rows, keep=keep), len(rows)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._rows.array.take(indices)

    @cached_property
    def rows_key(self) -> str:
        return hash_array(self._rows.array)


class Without(Choice):
    """All rows of ``before`` but ``dropped``, which ascend."""

    reason: str

    def __init__(self, before: DatasetView, dropped: np.ndarray, reason: str) -> None:
        self._before, self.reason = before, reason
        self.size = len(before) - len(dropped)
        # The table lists the kept rows if they are the fewer. Else it has, for each
        # dropped row, the number of kept rows before it.
        self._lists_kept = self.size < len(dropped)
        table = (
            self._others(dropped)
            if self._lists_kept
            else dropped - np.arange(len(dropped))
        )
        self._table = StoredArray(table.astype(np.int64, copy=False))

    def _others(self, rows: np.ndarray) -> np.ndarray:
        return np.delete(np.arange(len(self._before)), rows)

    def take(self, indices: np.ndarray) -> np.ndarray:
        if self._lists_kept:
            return self._table.array.take(indices)
        return indices + self._table.array.searchsorted(indices, side="right")

    @cached_property
    def rows_key(self) -> str:
        return digest(
            "without", len(self._before), self.size, hash_array(self._table.array)
        )

    def dropped(self) -> np.ndarray:
        table = self._table.array
        if self._lists_kept:
            return self._others(table)
        return table + np.arange(len(table))

    @cached_property
    def counts(self) -> list[tuple[int, Drop]]:
        return count_dropped(self._before, self.dropped(), self.reason, 1)
