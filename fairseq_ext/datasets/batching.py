"""From lengths to batches, for fairseq's hooks, our iterator and ``BatchLoader``."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from fairseq.data.data_utils_fast import batch_by_size_vec

from fairseq_ext.core.lengths import BLOCK_ROWS, Lengths
from fairseq_ext.core.ordering import CompactOrder, Sorted, sorted_batch_bounds
from fairseq_ext.core.ragged import offsets_of


def by_length(
    blocks: Iterable[tuple[np.ndarray, Lengths]], size: int, key: int | None
) -> Sorted:
    """Sort ascending blocks of indices below ``size``. ``key`` shuffles the ties."""
    order = CompactOrder(size, key)
    for rows, lengths in blocks:
        order.add(rows, lengths)
    return order.finish()


def cut(
    order: Sorted,
    max_tokens: int | None,
    max_rows: int | None,
    multiple: int,
    locate: Callable[[int], str],
) -> np.ndarray:
    """Return where each of fairseq's batches starts, then the end of the last."""
    indices, lengths, counts = order
    if max_tokens is not None and lengths.max(initial=0) > max_tokens:
        row = indices[counts[: lengths.argmax()].sum()]
        raise ValueError(
            f"{locate(int(row))} has {lengths.max():,} tokens, more than "
            f"max_tokens {max_tokens:,}. Raise it, or filter or truncate long rows"
        )
    if (lengths[1:] >= lengths[:-1]).all():
        return sorted_batch_bounds(lengths, counts, max_tokens, max_rows, multiple)
    return batch_bounds(lengths.repeat(counts), max_tokens, max_rows, multiple)


def cut_by_corpus(
    order: Sorted,
    corpus_of: Callable[[np.ndarray], np.ndarray],
    *limits: Any,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``cut`` each corpus alone. Return the rows, bounds and each batch's corpus."""
    steps = range(BLOCK_ROWS, len(order.indices), BLOCK_ROWS)
    parts = (part.astype(np.int64) for part in np.split(order.indices, steps))
    corpora = np.concatenate([corpus_of(part).astype(np.int32) for part in parts])
    grouped = corpora.argsort(kind="stable")
    indices, lengths = (
        order.indices[grouped],
        order.lengths.repeat(order.counts)[grouped],
    )
    starts = offsets_of(np.bincount(corpora))
    ends = [
        start + cut(Sorted.of(indices[start:stop], lengths[start:stop]), *limits)[1:]
        for start, stop in itertools.pairwise(starts.tolist())
    ]
    owners = np.arange(len(ends)).repeat(np.array([len(own) for own in ends], int))
    return indices, np.concatenate([[0], *ends]), owners


def batch_bounds(
    lengths: np.ndarray, max_tokens: int | None, max_rows: int | None, multiple: int
) -> np.ndarray:
    """Cut rows in any order, with fairseq's compiled routine.

    On fairseq's main branch, the function around it drops an odd last batch.
    """
    wide = lengths.astype(np.int64)
    limits = int(max_tokens or -1), int(max_rows or -1), multiple
    return offsets_of(
        [len(b) for b in batch_by_size_vec(wide, wide, *limits) if len(b)]
    )
