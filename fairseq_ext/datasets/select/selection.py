"""A dataset without some of its rows."""

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.corpus.routed import RowWise, Wrapper
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.combine.join_limits import joining_only_kept


class Selection(Wrapper):
    """``inner`` without the rows ``dropped`` (ascending), counted under ``reason``."""

    commutes = False
    drop_reason = ""
    with_children = Wrapper.copy_with

    def __init__(self, inner: DatasetView, dropped: np.ndarray, reason: str) -> None:
        self._adopt([inner])
        self.drop_reason, self._size = reason, len(inner) - len(dropped)
        # The table lists the kept rows if they are the fewer. Else it has, for each
        # dropped row, the number of kept rows before it.
        self._lists_kept = self._size < len(dropped)
        table = (
            self._others(dropped)
            if self._lists_kept
            else dropped - np.arange(len(dropped))
        )
        self._table = StoredArray(table.astype(np.int64, copy=False))
        self._adopt([joining_only_kept(self)])

    def _others(self, rows: np.ndarray) -> np.ndarray:
        return np.delete(np.arange(len(self.inner)), rows)

    def __len__(self) -> int:
        return self._size

    def route(self, indices: np.ndarray, epoch: int) -> tuple[int, np.ndarray]:
        if self._lists_kept:
            return 0, self._table.array.take(indices)
        return 0, indices + self._table.array.searchsorted(indices, side="right")

    def left_out(self, epoch: int) -> list[np.ndarray]:
        table = self._table.array
        return [
            self._others(table) if self._lists_kept else table + np.arange(len(table))
        ]


def unfiltered(view: DatasetView) -> tuple[DatasetView, np.ndarray | None]:
    """Return ``view`` without the filters that only maps wrap, and the rows they kept.

    The rows are None if there is no such filter.
    """
    if isinstance(view, Selection):
        _, rows = view.route(np.arange(len(view)), 1)
        whole, kept = unfiltered(view.inner)
        return whole, rows if kept is None else kept[rows]
    if isinstance(view, RowWise):
        rewrites = type(view).rewrite is not RowWise.rewrite
        whole, kept = unfiltered(view.inner)
        if kept is not None and (rewrites or type(view).fetch is RowWise.fetch):
            return view.with_children([whole]) if rewrites else whole, kept
    return view, None
