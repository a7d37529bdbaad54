"""Replacing a few of a batch's rows, without moving the tokens of the others."""

from __future__ import annotations

import numpy as np

from fairseq_ext.core.ragged import Ragged


def spliced(rows: Ragged, places: np.ndarray, new: Ragged) -> Ragged:
    """Return ``rows`` with those at ``places`` replaced by the rows of ``new``."""
    if len(rows.data) > 2 * rows.lengths.sum():
        rows = rows.packed()  # Its data may be a whole memory-mapped corpus.
    new = new.packed()
    lengths, starts = rows.lengths.copy(), rows.starts.copy()
    lengths[places], starts[places] = new.lengths, len(rows.data) + new.starts
    return Ragged(np.concatenate([rows.data, new.data]), lengths, starts)
