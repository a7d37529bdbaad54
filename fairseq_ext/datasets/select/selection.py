"""A dataset without some of its rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fairseq_ext.core.lengths import BLOCK_ROWS, blocks, counted
from fairseq_ext.core.stored import StoredArray
from fairseq_ext.datasets.view import DatasetView, Drop
from fairseq_ext.datasets.wrapper import Reindexed

#: Given a dataset and some of its indices, marks the rows to drop; None for none.
Test = Callable[[DatasetView, np.ndarray], np.ndarray | None]


class Selection(Reindexed):
    """``inner`` without the rows ``dropped`` (ascending), counted under ``reason``.

    It stores the dropped rows or the kept ones, whichever are fewer.
    """

    def __init__(self, inner: DatasetView, dropped: np.ndarray, reason: str) -> None:
        super().__init__(inner)
        tokens = sum(
            int(counted(inner.max_lengths(dropped[s : s + BLOCK_ROWS])).sum())
            for s in range(0, len(dropped), BLOCK_ROWS)
        )
        self._drop = Drop(reason, len(dropped), tokens)
        self._size = len(inner) - len(dropped)
        self._lists_kept = self._size < len(dropped)
        if self._lists_kept:
            kept = np.ones(len(inner), bool)
            kept[dropped] = False
            table = np.flatnonzero(kept)
        else:
            # For each dropped row, the number of kept rows before it.
            table = dropped - np.arange(len(dropped))
        self._table = StoredArray(table.astype(np.int64, copy=False))

    def __len__(self) -> int:
        return self._size

    def rows(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self._lists_kept:
            return self._table.array.take(indices)
        return indices + self._table.array.searchsorted(indices, side="right")

    def drops(self, epoch: int) -> list[Drop]:
        return [*super().drops(epoch), *([self._drop] if self._drop.rows else [])]

    def unfiltered(self) -> tuple[DatasetView, np.ndarray | None]:
        kept = self.rows(np.arange(self._size), 1)
        whole, inner_kept = self.inner.unfiltered()
        return whole, kept if inner_kept is None else inner_kept[kept]


def select(
    dataset: DatasetView, test: Test, reason: str, step: int = BLOCK_ROWS
) -> DatasetView:
    """Return ``dataset`` without the rows that ``test`` marks: itself, if none."""
    dropped = []
    for rows in blocks(0, len(dataset), step):
        marks = test(dataset, rows)
        if marks is not None and marks.any():
            dropped.append(rows[marks])
    return Selection(dataset, np.concatenate(dropped), reason) if dropped else dataset
