"""Counting the batches that some rows would make, without sorting the rows."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fairseq_ext.core.lengths import longest, too_long
from fairseq_ext.core.ordering import sorted_batch_bounds
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.planning.plan import Request

#: Some distinct widths, and the number of rows that have each.
Histogram = tuple[np.ndarray, np.ndarray]


def histogram(
    view: DatasetView,
    blocks: Iterable[tuple[np.ndarray, int]],
    request: Request,
    epoch: int,
) -> Histogram | None:
    """Count rows by width. Return None if one is too long and may not be skipped.

    Args:
        blocks: Rows, and how often each counts. A negative number takes rows out.
    """
    parts = []
    for rows, times in blocks:
        lengths = view.lengths(rows, epoch)
        widths = longest(lengths)
        if (over := too_long(lengths, *request.length_limit)) is not None:
            if not request.skips_long_rows:
                return None
            widths = widths[~over]
        if widths.max(initial=0) > len(widths):  # As with audio: bins would be many.
            found, counts = np.unique(widths, return_counts=True)
        else:
            counts = np.bincount(widths)
            found = np.arange(len(counts))
        parts.append((found, counts * times))
    return _merged(parts)


def _merged(parts: list[Histogram]) -> Histogram:
    """Add histograms up. The result's widths ascend, and none has a count of 0."""
    none = np.empty(0, np.int64)
    widths, places = np.unique(
        np.concatenate([none, *(widths for widths, _ in parts)]), return_inverse=True
    )
    counts = np.zeros(len(widths), np.int64)
    np.add.at(counts, places, np.concatenate([none, *(own for _, own in parts)]))
    return widths[counts > 0], counts[counts > 0]


def batch_count(rows: Histogram, request: Request) -> int:
    """Return how many batches the rows make, once they are sorted by width."""
    widths, counts = rows
    bounds = sorted_batch_bounds(request.padded(widths), counts, *request.batch_limits)
    return len(bounds) - 1
