"""Keeps the offsets of a ``.bin`` file over 2 GiB right under NumPy 2.

MMapIndexedDatasetBuilder.merge_file_ (0.12.2 and main), which joins the work of
``fairseq-preprocess --workers``, collects the rows' sizes as int32. NumPy 1 widened
their running sum; NumPy 2 lets it wrap round.
"""

import functools
from typing import Any

import numpy as np

from ..source import mentions


def widen_offsets() -> bool:
    """Write offsets in 64 bits, and correct wrapped ones when an index is opened."""
    if not mentions("fairseq.data.indexed_dataset", "address += size * dtype_size"):
        return False
    from fairseq.data.indexed_dataset import (
        MMapIndexedDataset,
        MMapIndexedDatasetBuilder,
    )

    finalize = MMapIndexedDatasetBuilder.finalize
    open_index = MMapIndexedDataset.Index.__init__

    @functools.wraps(finalize)
    def finalize_with_wide_sizes(self: Any, index_file: str) -> None:
        self._sizes = list(map(int, self._sizes))
        finalize(self, index_file)

    @functools.wraps(open_index)
    def open_and_correct(self: Any, path: str) -> None:
        open_index(self, path)
        corrected = unwrapped_offsets(self._sizes, self._pointers, self._dtype_size)
        if corrected is not None:
            self._pointers = corrected

    MMapIndexedDatasetBuilder.finalize = finalize_with_wide_sizes
    MMapIndexedDataset.Index.__init__ = open_and_correct
    return True


def unwrapped_offsets(
    sizes: np.ndarray, offsets: np.ndarray, token_bytes: int
) -> np.ndarray | None:
    """Return the rows' true offsets if those given wrapped round at 32 bits."""
    if not len(sizes):
        return None
    lost = int(sizes[:-1].sum(dtype=np.int64)) * token_bytes - int(offsets[-1])
    if lost <= 0 or lost % 2**32:
        return None
    return (np.cumsum(sizes, dtype=np.int64) - sizes) * token_bytes
