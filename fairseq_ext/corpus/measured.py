"""Lengths that can only be found by reading every row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.scans import cached_scan
from fairseq_ext.core.lengths import Lengths, blocks, join_lengths
from fairseq_ext.samples.rows import Samples
from fairseq_ext.samples.trees import measure

#: How many rows are fetched at a time when each becomes a Python object.
FETCHED_ROWS = 256
Read = Callable[[np.ndarray], Samples]


def measured(read: Read, count: int) -> Lengths:
    """Return the lengths of rows 0 to ``count``, reading a few at a time."""
    found = [measure(read(rows)) for rows in blocks(0, count, FETCHED_ROWS)]
    return join_lengths(found or [measure([])])


class MeasuredLengths:
    """The lengths of all of a dataset's rows, in epoch 1 and in the latest epoch."""

    def __init__(self) -> None:
        self._tables: dict[int, dict[str, StoredArray]] = {}

    def take(
        self,
        indices: np.ndarray,
        epoch: int,
        read: Read,
        size: int,
        key: Callable[[], str | None] = lambda: None,
    ) -> Lengths:
        """Return some rows' lengths. With a ``key``, the cache keeps all of them."""

        def scan() -> Lengths:
            return {f: c.astype(np.int32) for f, c in measured(read, size).items()}

        if epoch not in self._tables:
            self._tables = {e: table for e, table in self._tables.items() if e == 1}
            self._tables[epoch] = {
                field: StoredArray(column, keep=epoch == 1)
                for field, column in cached_scan(key, scan).items()
            }
        return {f: c.array.take(indices) for f, c in self._tables[epoch].items()}
