"""The figures of one planned epoch: rows, tokens, padding and lengths."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import BLOCK_ROWS, in_fairseq_order, join_lengths, longest
from fairseq_ext.epochs.iterator import RecipeIterator
from fairseq_ext.planning.figures import Figures
from fairseq_ext.planning.plan import Order, plan_of
from fairseq_ext.preview.contents import read_contents
from fairseq_ext.tasks.mixin import RecipeTask

#: The figures of one epoch of a split, as ``--json`` prints them.
EpochFigures = dict[str, Any]
_LENGTH_BINS = 48
#: A flag is suggested if it saves over this share of the steps, or of the waiting.
_WORTH_SAYING = 0.1
#: Nor is a saving of less than this share of a step worth a line.
_LEAST_WAITING = 0.01


def planned_figures(iterator: RecipeIterator, shuffle: bool = True) -> Figures:
    """Return each corpus's figures, without the batches that the epoch skips."""
    return iterator.planner.figures(iterator.plan, iterator.start(shuffle).skipped())


def epoch_figures(
    task: RecipeTask, iterator: RecipeIterator, shuffle: bool
) -> EpochFigures:
    """Return the figures of the epoch that an iterator has planned."""
    plan, view, ranks = iterator.plan, iterator.planner.view, iterator.num_shards
    queue = iterator.start(shuffle).remaining(ranks)
    corpora = planned_figures(iterator, shuffle)
    figures: EpochFigures = {
        "epoch": plan.epoch,
        "batches": len(queue),
        "rows": sum(corpus["rows"] for corpus in corpora.values()),
        "tokens": sum(corpus["tokens"] for corpus in corpora.values()),
        "ranks": ranks,
        "padding": 0.0,
        "rank_imbalance": 0.0,
        "advice": [],
        "corpora": corpora,
    }
    if not len(queue):
        return figures
    indices = plan.indices.astype(np.int64)
    parts = np.array_split(indices, 1 + len(indices) // BLOCK_ROWS)
    lengths = in_fairseq_order(
        join_lengths([view.lengths(p, plan.epoch) for p in parts])
    )
    sizes, real_tokens = np.diff(plan.bounds), 0
    padded = np.zeros(len(plan), np.int64)  # Each batch's tokens, padding included.
    for column in lengths.values():
        # reduceat needs an item at each start, and the last batches may be empty.
        column, starts = np.append(column, 0), plan.bounds[:-1]
        padded += iterator.request.padded(np.maximum.reduceat(column, starts)) * sizes
        sums = np.add.reduceat(column, starts, dtype=np.int64) * (sizes > 0)
        real_tokens += int(sums[queue].sum())
    figures["padding"] = 1 - real_tokens / max(int(padded[queue].sum()), 1)
    figures["rank_imbalance"] = _imbalance(padded[queue], ranks)
    if shuffle:  # It is training.
        figures["advice"] = [*_fewer_steps(iterator), *_less_waiting(iterator, padded)]
    owners = view.corpus_of(indices, plan.epoch)
    order = owners.argsort(kind="stable")
    bounds = owners[order].searchsorted(np.arange(len(corpora) + 1))
    costs = longest(lengths)
    for number, (name, corpus) in enumerate(corpora.items()):
        own = order[bounds[number] : bounds[number + 1]]
        counts, edges = np.histogram(costs[own], _bin_edges(int(costs.max())))
        corpus["lengths"] = {"edges": edges.tolist(), "rows": counts.tolist()}
        corpus.update(read_contents(task, view, name, indices[own], plan.epoch))
    return figures


def _imbalance(batch_tokens: np.ndarray, ranks: int) -> float:
    """A step takes as long as its largest batch. Return the share that ranks wait."""
    steps = np.pad(batch_tokens, (0, -len(batch_tokens) % ranks)).reshape(-1, ranks)
    return 1 - int(steps.sum()) / max(ranks * int(steps.max(axis=1).sum()), 1)


def _fewer_steps(iterator: RecipeIterator) -> Iterator[str]:
    """Long rows make small batches, which lose much when rounded down to a multiple."""
    plan, request, ranks = iterator.plan, iterator.request, iterator.num_shards
    if request.row_multiple == 1:
        return
    request, rows = replace(request, row_multiple=1), plan.indices.astype(np.int64)
    if request.order is Order.STOCK:
        request = replace(request, order=Order.GIVEN)
    other = plan_of(iterator.planner.view, rows, request, plan.epoch)
    other = other.split(ranks) if request.one_corpus else other
    now, then = (-(-len(own) // ranks) for own in (plan, other))
    if then < (1 - _WORTH_SAYING) * now:
        yield (
            f"--required-batch-size-multiple 1 would save {1 - then / now:.0%} of the "
            f"steps: {then:,} in place of {now:,}"
        )


def _less_waiting(iterator: RecipeIterator, padded: np.ndarray) -> Iterator[str]:
    position, ranks = iterator.start(shuffle=True), iterator.num_shards
    now, then = (
        _imbalance(padded[own.remaining(ranks)], ranks)
        for own in (position, replace(position, grouped=True))
    )
    if now - then > max(_WORTH_SAYING * now, _LEAST_WAITING):
        yield (
            f"--grouped-shuffling would save {1 - then / now:.0%} of the ranks' "
            f"waiting: {then:.1%} of each step in place of {now:.1%}"
        )


def _bin_edges(longest_row: int) -> np.ndarray:
    """Return a histogram's edges: whole numbers, further apart for longer rows."""
    edges = np.geomspace(1, longest_row + 1, _LENGTH_BINS)
    return np.unique(edges.round().astype(np.int64))
