"""Planning an epoch: which rows, in which batches."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from fairseq_ext.core.ordering import Sorted, stock_order
from fairseq_ext.core.ragged import offsets_of, ranges
from fairseq_ext.datasets.batching import by_length, cut, cut_by_corpus
from fairseq_ext.datasets.foreign.layouts import layout_of
from fairseq_ext.datasets.mixing.mix import Mix
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import RowWise
from fairseq_ext.epochs.spans import filled, steps_needed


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
    one_corpus: bool = False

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
    #: The first corpus of each of the dataset's :func:`members`.
    firsts: Any = (0,)
    #: The corpus of each batch, if each has only one.
    owners: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def batch(self, number: int) -> np.ndarray:
        start, stop = self.bounds[number : number + 2]
        return self.indices[start:stop].astype(np.int64)

    def spans(self, numbers: np.ndarray) -> np.ndarray:
        """Return where each of these batches starts and stops."""
        return np.stack([self.bounds[numbers], self.bounds[numbers + 1]], axis=1)

    def rows(self, spans: np.ndarray) -> np.ndarray:
        starts, stops = spans.T
        return self.indices[ranges(starts, stops - starts)].astype(np.int64)

    def batches_on(self, ranks: int) -> int:
        """Return how many batches it takes, once no step of the ranks mixes corpora."""
        if self.owners is None:
            return len(self)
        return int(steps_needed(self.owners, ranks).sum()) * ranks

    def split(self, ranks: int, batches: int = 0) -> Plan:
        """Split the largest batches, to give whole steps and at least ``batches``."""
        numbers = np.arange(len(self))
        owners = 0 * numbers if self.owners is None else self.owners
        spans, owners = filled(self.spans(numbers), owners, ranks, batches // ranks)
        bounds = np.append(spans[:, 0], self.bounds[-1])
        return replace(
            self, bounds=bounds, owners=None if self.owners is None else owners
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every batch's rows, and of each member's tokens."""
        counts = np.add.reduceat(self.counts, self.firsts)
        parts = self.indices.astype("<i4", copy=False), self.bounds, counts
        return f"{key_of(*(zlib.crc32(part.data) for part in parts)):016x}"


def top_mix(dataset: DatasetView) -> Mix | None:
    """Return the mix whose indices are the dataset's own, if there is one."""
    while isinstance(dataset, RowWise):
        dataset = dataset.inner
    return dataset if isinstance(dataset, Mix) else None


def members(dataset: DatasetView) -> dict[str, DatasetView]:
    """Return what gets a quota: the corpora, but a slice or shuffle of a mix as one.

    A saved position has its checksums and token counts by these.
    """
    mix = top_mix(dataset)
    return (
        dict(zip(mix.names, mix.children, strict=True))
        if mix is not None
        else {"data": dataset}
    )


def _blocks_by_corpus(
    dataset: DatasetView, epoch: int
) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield ascending indices with their corpus: one number, where that will do."""
    mix = top_mix(dataset)
    if mix is not None and len(mix.children) == len(mix.corpora):
        corpora, bounds, _ = mix.windows.layout(epoch)
        for corpus, start, stop in zip(corpora, bounds, bounds[1:], strict=False):
            yield from ((corpus, rows) for rows in blocks(start, stop))
    else:
        yield from ((dataset.corpus_of(r, epoch), r) for r in blocks(0, len(dataset)))


def _tally(counts: np.ndarray, corpus: Any, tokens: np.ndarray) -> None:
    if np.ndim(corpus):
        np.add.at(counts, corpus, np.stack([np.ones_like(tokens), tokens], axis=1))
    else:
        counts[corpus] += len(tokens), tokens.sum()


def make_plan(dataset: DatasetView, request: Request, epoch: int) -> Plan:
    """Plan in one pass over the epoch's lengths, and one sort."""
    counts = np.zeros((len(dataset.corpora), 4), np.int64)

    def within_limit() -> Iterator[tuple[np.ndarray, Lengths]]:
        for corpus, rows in _blocks_by_corpus(dataset, epoch):
            lengths = dataset.lengths(rows, epoch)
            over = too_long(lengths, request.max_positions, request.longest_row)
            if over is not None:
                if not request.skips_long_rows:
                    raise _too_long(dataset, request, epoch, rows, lengths, over)
                theirs = corpus[over] if np.ndim(corpus) else corpus
                _tally(counts[:, 2:], theirs, counted(lengths)[over])
                rows, lengths = rows[~over], {f: c[~over] for f, c in lengths.items()}
                corpus = corpus[~over] if np.ndim(corpus) else corpus
            _tally(counts[:, :2], corpus, counted(lengths))
            yield rows, lengths

    key = key_of(request.seed, epoch) if dataset.shuffle else None
    order = by_length(within_limit(), len(dataset), key)
    if request.stock_seed is not None:
        order = _as_stock(dataset, request, epoch, order.indices)
    order = order._replace(lengths=request.padded(order.lengths))
    locate = partial(dataset.locate, epoch=epoch)
    limits = request.max_tokens, request.max_rows, request.row_multiple, locate
    if request.one_corpus:
        corpus_of = partial(dataset.corpus_of, epoch=epoch)
        indices, bounds, owners = cut_by_corpus(order, corpus_of, *limits)
    else:
        indices, bounds, owners = order.indices, cut(order, *limits), None
    firsts = offsets_of([len(member.corpora) for member in members(dataset).values()])
    return Plan(epoch, indices, bounds, counts, firsts[:-1], owners)


def _as_stock(
    dataset: DatasetView, request: Request, epoch: int, rows: np.ndarray
) -> Sorted:
    """Return ``rows`` in the order of the stock dataset with the same layout."""
    layout = layout_of(dataset.collator).get("collator", "") if dataset.collator else ""
    # Stock's classifier shuffles as it loads, with --seed itself on every fairseq.
    seed = (
        request.seed + epoch - 1 if layout == "classification" else request.stock_seed
    )
    random = np.random.RandomState(seed) if dataset.shuffle else None
    lengths = dataset.lengths(np.arange(len(dataset)), epoch)
    indices = stock_order(lengths, layout, random)
    if len(rows) < len(indices):
        indices = indices[np.isin(indices, rows)]
    return Sorted.of(indices, longest(lengths)[indices])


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
