"""The figures of each split."""

from __future__ import annotations

from typing import Any

import numpy as np
from fairseq.utils import resolve_max_positions

from fairseq_ext.core.lengths import BLOCK_ROWS, in_fairseq_order, join_lengths, longest
from fairseq_ext.epochs.iterator import RecipeIterator
from fairseq_ext.epochs.report import Figures
from fairseq_ext.epochs.steering.iterator import SteeredIterator
from fairseq_ext.preview.contents import read_contents


def iterator_for(
    task: Any, cfg: Any, model_limit: Any, split: str, epoch: int, update: int = 0
) -> RecipeIterator:
    """Ask for a split's iterator as ``trainer.py`` does."""
    data, is_training = cfg.dataset, split == cfg.dataset.train_subset
    seed = cfg.common.seed
    options = {
        "max_tokens": data.max_tokens_valid,
        "max_sentences": data.batch_size_valid,
        "ignore_invalid_inputs": data.skip_invalid_size_inputs_valid_test,
    }
    if is_training:
        seed += epoch if data.update_ordered_indices_seed else 0
        options = {
            "max_tokens": data.max_tokens,
            "max_sentences": data.batch_size,
            "ignore_invalid_inputs": True,
            "epoch": epoch,
            "skip_remainder_batch": cfg.optimization.skip_remainder_batch,
            "grouped_shuffling": data.grouped_shuffling,
        }
    budget = data.max_tokens if is_training else None
    iterator: RecipeIterator = task.get_batch_iterator(
        task.dataset(split),
        max_positions=resolve_max_positions(task.max_positions(), model_limit, budget),
        required_batch_size_multiple=data.required_batch_size_multiple,
        seed=seed,
        num_shards=cfg.distributed_training.distributed_world_size,
        **options,
    )
    if isinstance(iterator, SteeredIterator):
        iterator.show_stage(update)
    return iterator


def corpus_figures(iterator: RecipeIterator, shuffle: bool = True) -> Figures:
    position = iterator.start(shuffle)
    return iterator.planner.figures(iterator.plan, position.queue()[position.used :])


def epoch_figures(task: Any, iterator: RecipeIterator, shuffle: bool) -> dict[str, Any]:
    """Return the figures of the epoch that an iterator has planned."""
    plan, view, ranks = iterator.plan, iterator.planner.view, iterator.num_shards
    queue = iterator.start(shuffle).remaining(ranks)
    corpora = corpus_figures(iterator, shuffle)
    figures = {
        "epoch": plan.epoch,
        "batches": len(queue),
        "rows": sum(corpus["rows"] for corpus in corpora.values()),
        "tokens": sum(corpus["tokens"] for corpus in corpora.values()),
        "ranks": ranks,
        "padding": 0.0,
        "rank_imbalance": 0.0,
        "corpora": corpora,
    }
    if not len(queue):
        return figures
    indices = plan.indices.astype(np.int64)
    parts = np.array_split(indices, 1 + len(indices) // BLOCK_ROWS)
    lengths = in_fairseq_order(
        join_lengths([view.lengths(p, plan.epoch) for p in parts])
    )
    sizes, real, padded = np.diff(plan.bounds), 0, np.zeros(len(plan), np.int64)
    for column in lengths.values():
        # A corpus with fewer rows than ranks has empty batches, which may come last.
        column, starts = np.append(column, 0), plan.bounds[:-1]
        padded += iterator.request.padded(np.maximum.reduceat(column, starts)) * sizes
        sums = np.add.reduceat(column, starts, dtype=np.int64) * (sizes > 0)
        real += int(sums[queue].sum())
    # A step takes as long as its largest batch, and the other ranks wait.
    steps = np.pad(padded[queue], (0, -len(queue) % ranks)).reshape(-1, ranks)
    figures["padding"] = 1 - real / max(int(steps.sum()), 1)
    figures["rank_imbalance"] = 1 - int(steps.sum()) / max(
        ranks * int(steps.max(axis=1).sum()), 1
    )
    owners = view.corpus_of(indices, plan.epoch)
    order = owners.argsort(kind="stable")
    bounds = owners[order].searchsorted(np.arange(len(corpora) + 1))
    costs = longest(lengths)
    for number, (name, corpus) in enumerate(corpora.items()):
        own = order[bounds[number] : bounds[number + 1]]
        counts, edges = np.histogram(costs[own], _edges(int(costs.max())))
        corpus["lengths"] = {"edges": edges.tolist(), "rows": counts.tolist()}
        corpus.update(read_contents(task, view, name, indices[own], plan.epoch))
    return figures


def _edges(longest_row: int) -> np.ndarray:
    """Return bins of whole lengths that widen with the length."""
    return np.unique(np.geomspace(1, longest_row + 1, 48).round().astype(np.int64))
