"""From lengths to batches, for fairseq's hooks, our iterator and ``BatchLoader``."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from fairseq.data.data_utils_fast import batch_by_size_vec

from fairseq_ext.core.lengths import BLOCK_ROWS, Lengths
from fairseq_ext.core.ordering import CompactOrder, Sorted, sorted_batch_bounds
from fairseq_ext.core.ragged import offsets_of


class BatchLimits(NamedTuple):
    """fairseq's --max-tokens, --batch-size and --required-batch-size-multiple."""

    max_tokens: int | None
    max_rows: int | None
    multiple: int = 1

    def within(self, budget: int | None) -> "BatchLimits":
        """Return the limits of a corpus that may have its own ``max_tokens``."""
        return self._replace(max_tokens=budget or self.max_tokens)


class Batches(NamedTuple):
    """Batch b is ``indices[bounds[b] : bounds[b + 1]]``."""

    indices: np.ndarray
    bounds: np.ndarray
    #: The corpus of each batch, ascending, if each batch has only one.
    owners: np.ndarray | None


def by_length(
    blocks: Iterable[tuple[np.ndarray, Lengths]], size: int, key: int | None
) -> Sorted:
    """Sort ascending blocks of indices below ``size``. ``key`` shuffles the ties."""
    order = CompactOrder(size, key)
    for rows, lengths in blocks:
        order.add(rows, lengths)
    return order.finish()


def cut_batches(
    order: Sorted,
    limits: Sequence[BatchLimits],
    locate: Callable[[int], str],
    corpus_of: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Batches:
    """Cut rows into batches by fairseq's rule, keeping their order.

    Args:
        limits: Those of each corpus. They differ only if there is a ``corpus_of``.
        locate: Says where a row comes from, if it is too long for any batch.
        corpus_of: If given, each corpus is cut into batches of its own.
    """
    if corpus_of is None:
        return Batches(order.indices, _bounds(order, limits[0], locate), None)
    steps = range(BLOCK_ROWS, len(order.indices), BLOCK_ROWS)
    parts = (part.astype(np.int64) for part in np.split(order.indices, steps))
    corpora = np.concatenate([corpus_of(part).astype(np.int32) for part in parts])
    grouped = corpora.argsort(kind="stable")
    indices = order.indices[grouped]
    lengths = order.lengths.repeat(order.counts)[grouped]
    ends = []
    spans = itertools.pairwise(offsets_of(np.bincount(corpora)).tolist())
    for number, (start, stop) in enumerate(spans):
        own = Sorted.of(indices[start:stop], lengths[start:stop])
        ends.append(start + _bounds(own, limits[number], locate)[1:])
    owners = np.arange(len(ends)).repeat(np.array([len(own) for own in ends], int))
    return Batches(indices, np.concatenate([[0], *ends]), owners)


def _bounds(
    order: Sorted, limits: BatchLimits, locate: Callable[[int], str]
) -> np.ndarray:
    """Return where each batch starts, and then where the last one ends."""
    indices, lengths, counts = order
    if limits.max_tokens is not None and lengths.max(initial=0) > limits.max_tokens:
        row = indices[counts[: lengths.argmax()].sum()]
        raise over_budget(locate(int(row)), int(lengths.max()), limits.max_tokens)
    if (lengths[1:] >= lengths[:-1]).all():
        return sorted_batch_bounds(lengths, counts, *limits)
    return batch_bounds(lengths.repeat(counts), *limits)


def over_budget(place: str, length: int, max_tokens: int) -> ValueError:
    """Return the error for a row that is too long for any batch."""
    return ValueError(
        f"{place} has {length:,} tokens, more than max_tokens {max_tokens:,}. "
        "Raise it, or filter or truncate long rows"
    )


def batch_bounds(
    lengths: np.ndarray, max_tokens: int | None, max_rows: int | None, multiple: int
) -> np.ndarray:
    """Return the bounds of batches over rows in any order.

    This calls fairseq's compiled routine and not ``batch_by_size`` around it, which on
    fairseq's main branch drops a last batch that is no multiple of ``multiple``.
    """
    wide = lengths.astype(np.int64)
    limits = int(max_tokens or -1), int(max_rows or -1), multiple
    return offsets_of(
        [len(b) for b in batch_by_size_vec(wide, wide, *limits) if len(b)]
    )
