"""Planning an epoch: which rows, in which batches."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from fairseq.data import data_utils
from fairseq.utils import resolve_max_positions

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import (
    Lengths,
    blocks,
    counted,
    limits_by_field,
    longest,
    too_long,
)
from fairseq_ext.core.ordering import CompactOrder, sorted_batch_bounds, stock_order
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.datasets.batching import batch_bounds
from fairseq_ext.datasets.foreign.layouts import layout_of
from fairseq_ext.datasets.view import DatasetView


@dataclass(frozen=True)
class Request:
    """All that decides a plan, besides the dataset and the epoch."""

    max_tokens: int | None = None
    max_rows: int | None = None
    max_positions: Any = None
    skips_long_rows: bool = False
    row_multiple: int = 1
    #: What the collator rounds a batch's width up to.
    width_multiple: int = 1
    seed: int = 1
    #: To order as stock fairseq does, the NumPy seed that it would use.
    stock_seed: int | None = None

    @property
    def longest_row(self) -> int | None:
        """The longest row that fits in a batch, once it is padded."""
        if self.max_tokens is None:
            return None
        return self.max_tokens - self.max_tokens % self.width_multiple

    def padded(self, widths: np.ndarray) -> np.ndarray:
        return widths + -widths % self.width_multiple


@dataclass
class Plan:
    """Batch b is ``indices[bounds[b] : bounds[b + 1]]``. Every rank has the same."""

    epoch: int
    indices: np.ndarray
    bounds: np.ndarray
    #: For each corpus: rows and tokens planned, then rows and tokens too long.
    counts: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def batch(self, number: int) -> np.ndarray:
        start, stop = self.bounds[number : number + 2]
        return self.indices[start:stop].astype(np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every batch's rows, and of each corpus's tokens."""
        parts = self.indices.astype("<i4", copy=False), self.bounds, self.counts
        return f"{key_of(*(zlib.crc32(part.data) for part in parts)):016x}"


def make_plan(dataset: DatasetView, request: Request, epoch: int) -> Plan:
    """Plan in one pass over the epoch's lengths, and one sort."""
    key = key_of(request.seed, epoch) if dataset.shuffle else None
    order = CompactOrder(len(dataset), key)
    counts = np.zeros((len(dataset.corpora), 4), np.int64)
    long_rows = []
    corpora, starts = dataset.runs(epoch)
    for corpus, start, stop in zip(corpora, starts, starts[1:], strict=False):
        for rows in blocks(start, stop):
            lengths = dataset.lengths(rows, epoch)
            over = too_long(lengths, request.max_positions, request.longest_row)
            if over is not None:
                if not request.skips_long_rows:
                    raise _too_long(dataset, request, epoch, rows, lengths, over)
                counts[corpus, 2:] += over.sum(), counted(lengths)[over].sum()
                long_rows.append(rows[over])
                rows, lengths = rows[~over], {f: c[~over] for f, c in lengths.items()}
            counts[corpus, :2] += len(rows), counted(lengths).sum()
            order.add(rows, lengths)
    limits = request.max_tokens, request.max_rows, request.row_multiple
    if request.stock_seed is None:
        indices, widths, rows_of_each = order.finish()
        bounds = sorted_batch_bounds(request.padded(widths), rows_of_each, *limits)
        return Plan(epoch, indices, bounds, counts)
    layout = layout_of(dataset.collator).get("collator", "") if dataset.collator else ""
    # Stock's classifier shuffles as it loads, with --seed itself on every fairseq.
    seed = (
        request.seed + epoch - 1 if layout == "classification" else request.stock_seed
    )
    random = np.random.RandomState(seed) if dataset.shuffle else None
    lengths = dataset.lengths(np.arange(len(dataset)), epoch)
    indices = stock_order(lengths, layout, random)
    if long_rows:
        indices = indices[~np.isin(indices, np.concatenate(long_rows))]
    bounds = batch_bounds(request.padded(longest(lengths)[indices]), *limits)
    return Plan(epoch, indices, bounds, counts)


def _too_long(
    dataset: DatasetView,
    request: Request,
    epoch: int,
    rows: np.ndarray,
    lengths: Lengths,
    over: np.ndarray,
) -> ValueError:
    at = int(over.argmax())
    limits = limits_by_field(lengths, request.max_positions, request.longest_row)
    name = next(name for name, limit in limits.items() if lengths[name][at] > limit)
    cause = "--max-tokens" if limits[name] == request.longest_row else "max positions"
    return ValueError(
        f"{dataset.locate(int(rows[at]), epoch)}: its {name} has a length of "
        f"{lengths[name][at]}, over the limit of {limits[name]} ({cause}). Raise the "
        "limit, or skip such rows with --skip-invalid-size-inputs-valid-test"
    )


def plan_by_hooks(task: Any, dataset: Any, request: Request, epoch: int) -> Plan:
    """Plan as stock fairseq does, for a dataset whose order or batches are its own."""
    seed = request.stock_seed
    with data_utils.numpy_seed(request.seed + epoch - 1 if seed is None else seed):
        indices = np.asarray(dataset.ordered_indices(), np.int64)
    size = len(indices)
    if request.max_positions is not None:
        limit = resolve_max_positions(request.max_positions, request.max_tokens)
        skips = request.skips_long_rows
        indices = task.filter_indices_by_size(indices, dataset, limit, skips)
    batches = []
    if len(indices):
        batches = dataset.batch_by_size(
            indices,
            max_tokens=request.max_tokens,
            max_sentences=request.max_rows,
            required_batch_size_multiple=request.row_multiple,
        )
    parts = [np.asarray(batch, np.int64) for batch in batches if len(batch)]
    rest = indices[sum(map(len, parts)) :]
    if len(rest) and np.array_equal(np.concatenate([*parts, rest]), indices):
        parts.append(rest)  # fairseq's main branch drops an odd last batch.
    indices = np.concatenate([indices[:0], *parts])
    counts = np.array([[len(indices), 0, size - len(indices), 0]])
    bounds = offsets_of([len(part) for part in parts])
    return Plan(epoch, indices, bounds, counts)
