"""Cutting ordered rows into batches."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from fairseq.data.data_utils_fast import batch_by_size_vec

from fairseq_ext.core.ragged import offsets_of


def check_budget(
    lengths: np.ndarray, max_tokens: int | None, locate: Callable[[int], str]
) -> None:
    """Raise if a row does not fit in a batch; ``locate`` names a position."""
    if max_tokens is not None and lengths.max(initial=0) > max_tokens:
        raise ValueError(
            f"{locate(int(lengths.argmax()))} has {lengths.max():,} tokens, more than "
            f"max_tokens {max_tokens:,}. Raise it, or filter or truncate long rows"
        )


def batch_bounds(
    lengths: np.ndarray, max_tokens: int | None, max_rows: int | None, multiple: int
) -> np.ndarray:
    """Return where each of fairseq's batches starts, then the end of the last.

    This calls the compiled routine itself: on fairseq's main branch,
    ``data_utils.batch_by_size`` drops a last batch that misses the multiple.
    """
    wide = lengths.astype(np.int64)
    batches = batch_by_size_vec(
        wide, wide, int(max_tokens or -1), int(max_rows or -1), multiple
    )
    return offsets_of([len(batch) for batch in batches if len(batch)])
