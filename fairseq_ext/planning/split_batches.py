"""Splitting batches, so that they fill a number of steps.

A batch is given by its span: where it starts and stops among a plan's rows.
"""

from __future__ import annotations

import heapq

import numpy as np

from fairseq_ext.core.quotas import apportion
from fairseq_ext.core.ragged import ranges


def split_largest(spans: np.ndarray, count: int) -> np.ndarray:
    """Split the largest batches until there are ``count``, keeping the rows' order.

    If there are too few rows for that, the last batches are empty.
    """
    if count == len(spans):
        return spans
    sizes = spans[:, 1] - spans[:, 0]
    pieces = np.ones_like(sizes)
    largest = [(-float(size), at) for at, size in enumerate(sizes.tolist())]
    heapq.heapify(largest)
    for _ in range(min(count, sizes.sum()) - len(spans)):
        _, at = largest[0]
        pieces[at] += 1
        heapq.heapreplace(largest, (-sizes[at] / pieces[at], at))
    whole = np.arange(len(spans)).repeat(pieces)
    edges = ranges(np.zeros_like(pieces), pieces)[:, None] + (0, 1)
    parts = spans[whole, :1] + sizes[whole, None] * edges // pieces[whole, None]
    empty = np.full((count - len(parts), 2), spans[:, 1].max(initial=0))
    return np.concatenate([parts, empty])


def steps_needed(owners: np.ndarray, ranks: int) -> np.ndarray:
    """Return the steps that each corpus's batches take, if no step mixes corpora."""
    steps: np.ndarray = -(-np.bincount(owners, minlength=1) // ranks)
    return steps


def filled(
    spans: np.ndarray, owners: np.ndarray, ranks: int, steps: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Give each corpus whole steps, and all together at least ``steps``.

    ``owners`` is the corpus of each batch, ascending. Returns new spans and owners.
    """
    counts = steps_needed(owners, ranks)
    if (spare := steps - int(counts.sum())) > 0:
        rows = np.bincount(owners, spans[:, 1] - spans[:, 0], 1).astype(np.int64)
        room = np.maximum(rows // ranks - counts, 0).tolist()
        counts += apportion(spare, rows.tolist(), room)
        counts[rows.argmax()] += steps - counts.sum()  # There are too few rows.
    groups = np.split(spans, owners.searchsorted(np.arange(1, len(counts))))
    parts = list(map(split_largest, groups, (counts * ranks).tolist()))
    return np.concatenate(parts), np.arange(len(counts)).repeat(counts * ranks)


def _has_empty(spans: np.ndarray) -> bool:
    return bool((spans[:, 0] == spans[:, 1]).any())


def without_empty(
    spans: np.ndarray, owners: np.ndarray | None, ranks: int, steps: int = 0
) -> np.ndarray:
    """Split batches into whole steps, at least ``steps``, with rows for every rank.

    With ``owners``, each step keeps to one corpus, unless that would leave a rank
    without rows or take more than ``steps``.
    """
    if owners is not None and (not steps or steps_needed(owners, ranks).sum() <= steps):
        by_corpus, _ = filled(spans, owners, ranks, steps)
        if not _has_empty(by_corpus):
            return by_corpus
    count = max(steps, -(-len(spans) // ranks)) * ranks
    split = split_largest(spans, count)
    if _has_empty(split):
        raise ValueError(
            f"{ranks} ranks need {count:,} batches to finish the epoch together, but "
            f"the number of rows for them is only {np.diff(spans).sum():,}. Use fewer "
            "ranks or larger batches, or pass drop_last=True. After a resume, "
            "set_epoch can also skip to the next epoch"
        )
    return split


def dealt(
    spans: np.ndarray, steps: int, rank: int, ranks: int, update_freq: int
) -> np.ndarray:
    """Return a rank's batches from a queue that the ranks take from in turn.

    If a rank's update ends on an empty batch, fairseq's trainer keeps the rank's
    gradients but not its count of tokens. So in each update empty batches come first.
    """
    table = np.pad(spans, ((0, steps * ranks - len(spans)), (0, 0)))
    table = table.reshape(steps, ranks, 2)
    is_filled, updates = table[..., 0] < table[..., 1], np.arange(steps) // update_freq
    # Empty batches within the queue come from a corpus with fewer rows than ranks.
    # Then all ranks reorder alike, so that each step still has one corpus.
    fullness = is_filled.sum(axis=1) if _has_empty(spans) else is_filled[:, rank]
    order = np.lexsort([fullness, updates])
    mine: np.ndarray = table[order, rank]
    return mine
