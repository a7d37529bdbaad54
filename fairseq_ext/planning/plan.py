"""Planning: which rows go in which batches."""

from __future__ import annotations

import enum
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import (
    Lengths,
    MaxPositions,
    blocks,
    counted,
    limits_by_field,
    longest,
)
from fairseq_ext.core.ordering import Sorted, stock_order
from fairseq_ext.core.permutation import permute
from fairseq_ext.core.ragged import offsets_of, ranges
from fairseq_ext.corpus.batching import Batches, BatchLimits, by_length, cut_batches
from fairseq_ext.corpus.foreign.layouts import layout_of
from fairseq_ext.corpus.length_limit import LengthLimit
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.rows import Listed
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.mix.record import members, mix_in
from fairseq_ext.planning.split_batches import filled


class Order(enum.Enum):
    """The order in which rows are cut into batches."""

    #: The values of --batch-order. These two apply the length limit, and count each
    #: corpus's rows and tokens for the log.
    COMPACT = "compact"
    STOCK = "stock"
    #: Those of ``BatchLoader``, which reads lengths only under a budget of tokens.
    BY_LENGTH = "by length"
    SHUFFLED = "shuffled"
    GIVEN = "given"


@dataclass(frozen=True)
class Request:
    """All that decides a plan, besides the dataset and the epoch."""

    max_tokens: int | None = None
    max_rows: int | None = None
    max_positions: MaxPositions = None
    skips_long_rows: bool = False
    row_multiple: int = 1
    #: The collator rounds a batch's width up to a multiple of this.
    width_multiple: int = 1
    seed: int = 1
    order: Order = Order.COMPACT
    #: For ``Order.STOCK``, the NumPy seed that stock fairseq would use in this epoch.
    stock_seed: int | None = None
    one_corpus: bool = False
    #: Whether a last batch that is not full is left out.
    drop_last: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "order": self.order.value}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Request:
        """Undo ``to_dict``, and JSON's turning of tuples into lists."""
        values: dict[str, Any] = {**saved, "order": Order(saved["order"])}
        if isinstance(saved["max_positions"], list):
            values["max_positions"] = tuple(saved["max_positions"])
        return cls(**values)

    def within(self, budget: int | None) -> Request:
        """Return the request for a corpus that may have its own ``max_tokens``."""
        return self if budget is None else replace(self, max_tokens=budget)

    @property
    def batch_limits(self) -> BatchLimits:
        return BatchLimits(self.max_tokens, self.max_rows, self.row_multiple)

    @property
    def length_limit(self) -> LengthLimit:
        if self.max_tokens is None:
            return LengthLimit(self.max_positions, None)
        longest_row = self.max_tokens - self.max_tokens % self.width_multiple
        return LengthLimit(self.max_positions, longest_row)

    def padded(self, widths: np.ndarray) -> np.ndarray:
        return widths + -widths % self.width_multiple

    def has_room(self, rows: int, width: int) -> bool:
        """Say whether a batch of ``rows`` rows can take one more of that width."""
        width += -width % self.width_multiple
        return (self.max_rows is None or rows < self.max_rows) and (
            self.max_tokens is None or (rows + 1) * width <= self.max_tokens
        )


@dataclass
class Plan:
    """Batch b is ``indices[bounds[b] : bounds[b + 1]]``. Every rank has the same."""

    epoch: int
    indices: np.ndarray
    bounds: np.ndarray
    #: For each corpus: the rows and tokens planned, then the rows and tokens too long.
    counts: np.ndarray
    #: The number of the first corpus in each of the dataset's ``members``.
    first_corpora: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    #: The corpus of each batch, if each batch has only one.
    owners: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def batch(self, number: int) -> np.ndarray:
        start, stop = self.bounds[number : number + 2]
        return self.indices[start:stop].astype(np.int64)

    def spans(self, numbers: np.ndarray) -> np.ndarray:
        """Return where each of these batches starts and stops in ``indices``."""
        return np.stack([self.bounds[numbers], self.bounds[numbers + 1]], axis=1)

    def rows(self, spans: np.ndarray) -> np.ndarray:
        starts, stops = spans.T
        return self.indices[ranges(starts, stops - starts)].astype(np.int64)

    def split(self, ranks: int, batches: int = 0) -> Plan:
        """Split the largest batches, to give whole steps and at least ``batches``."""
        owners = np.zeros(len(self), int) if self.owners is None else self.owners
        spans = self.spans(np.arange(len(self)))
        spans, owners = filled(spans, owners, ranks, batches // ranks)
        bounds = np.append(spans[:, 0], self.bounds[-1])
        return replace(
            self, bounds=bounds, owners=None if self.owners is None else owners
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every batch's rows, and of each member's counts."""
        counts = np.add.reduceat(self.counts, self.first_corpora)
        parts = self.indices.astype("<i4", copy=False), self.bounds, counts
        return f"{key_of(*(zlib.crc32(part.data) for part in parts)):016x}"


def make_plan(dataset: DatasetView, request: Request, epoch: int) -> Plan:
    """Plan all rows of an epoch, in one pass over their lengths and one sort."""
    counts = np.zeros((len(dataset.corpora), 4), np.int64)
    order = _ORDERS[request.order](dataset, request, epoch, counts)
    batches = cut_batches(
        order._replace(lengths=request.padded(order.lengths)),
        [request.within(budget).batch_limits for budget in dataset.budgets],
        partial(dataset.locate, epoch=epoch),
        partial(dataset.corpus_of, epoch=epoch) if request.one_corpus else None,
    )
    if request.drop_last:
        batches = _without_short_last(batches, dataset, request, epoch)
    firsts = offsets_of([len(member.corpora) for member in members(dataset).values()])
    indices, bounds, owners = batches
    return Plan(epoch, indices, bounds, counts, firsts[:-1], owners)


def plan_of(view: DatasetView, rows: np.ndarray, request: Request, epoch: int) -> Plan:
    """Plan the batches of some rows of ``view``, which may repeat."""
    plan = make_plan(Corpus(view, (Listed(rows, keep=False),)), request, epoch)
    return replace(plan, indices=rows.take(plan.indices))


def tally(counts: np.ndarray, corpus: int | np.ndarray, tokens: np.ndarray) -> None:
    """Add rows to their corpora's (rows, tokens). ``corpus`` is one, or one a row."""
    if np.ndim(corpus):
        rows = np.bincount(corpus, minlength=len(counts))
        counts[:, 0] += rows
        counts[:, 1] += np.bincount(corpus, tokens, len(counts)).astype(np.int64)
    else:
        counts[corpus] += len(tokens), tokens.sum()


def _blocks_by_corpus(
    dataset: DatasetView, epoch: int
) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield ascending indices with their corpus: one number, where all share it."""
    mix = mix_in(dataset)
    if mix is not None and len(mix.children) == len(mix.corpora):
        _, corpora, bounds, _ = mix.windows.layout(epoch)
        for corpus, start, stop in zip(corpora, bounds, bounds[1:], strict=False):
            yield from ((corpus, rows) for rows in blocks(start, stop))
    else:
        yield from ((dataset.corpus_of(r, epoch), r) for r in blocks(0, len(dataset)))


def _rows_within_limit(
    dataset: DatasetView, request: Request, epoch: int, counts: np.ndarray
) -> Iterator[tuple[np.ndarray, Lengths]]:
    """Yield the rows that are not too long, and add all rows to ``counts``."""
    for corpus, rows in _blocks_by_corpus(dataset, epoch):
        lengths = dataset.lengths(rows, epoch)
        over = _too_long(dataset, request, lengths, corpus)
        if over is not None:
            if not request.skips_long_rows:
                raise _over_limit(dataset, request, epoch, int(rows[over.argmax()]))
            theirs = corpus[over] if np.ndim(corpus) else corpus
            tally(counts[:, 2:], theirs, counted(lengths)[over])
            rows, lengths = rows[~over], {f: c[~over] for f, c in lengths.items()}
            corpus = corpus[~over] if np.ndim(corpus) else corpus
        tally(counts[:, :2], corpus, counted(lengths))
        yield rows, lengths


def _too_long(
    dataset: DatasetView, request: Request, lengths: Lengths, corpus: int | np.ndarray
) -> np.ndarray | None:
    if not np.ndim(corpus):
        return request.within(dataset.budgets[corpus]).length_limit.marks(lengths)
    if not any(dataset.budgets):
        return request.length_limit.marks(lengths)
    marks = [
        over & (corpus == number)
        for number in np.unique(corpus).tolist()
        if (over := _too_long(dataset, request, lengths, number)) is not None
    ]
    return np.any(marks, axis=0) if np.any(marks) else None


def _over_limit(
    dataset: DatasetView, request: Request, epoch: int, row: int
) -> ValueError:
    rows = np.array([row])
    budget = dataset.budgets[dataset.corpus_of(rows, epoch)[0]]
    lengths, limit = dataset.lengths(rows, epoch), request.within(budget).length_limit
    limits = limits_by_field(lengths, *limit)
    name = next(name for name, most in limits.items() if lengths[name][0] > most)
    flag = "--max-tokens" if budget is None else "its corpus's max_tokens"
    cause = flag if limits[name] == limit.longest_row else "max positions"
    return ValueError(
        f"{dataset.locate(row, epoch)}: its {name} has a length of "
        f"{lengths[name][0]}, over the limit of {limits[name]} ({cause}). Raise the "
        "limit, or skip such rows with --skip-invalid-size-inputs-valid-test"
    )


def _compact(
    dataset: DatasetView, request: Request, epoch: int, counts: np.ndarray
) -> Sorted:
    key = key_of(request.seed, epoch) if dataset.shuffle else None
    kept = _rows_within_limit(dataset, request, epoch, counts)
    return by_length(kept, len(dataset), key)


def _stock(
    dataset: DatasetView, request: Request, epoch: int, counts: np.ndarray
) -> Sorted:
    """Return the order of the stock dataset that collates as this one does."""
    is_kept = np.zeros(len(dataset), bool)
    for rows, _ in _rows_within_limit(dataset, request, epoch, counts):
        is_kept[rows] = True
    layout = layout_of(dataset.collator) if dataset.collator else {}
    kind = layout.get("stock_order", "fields")
    # Such a dataset is shuffled as it is loaded, with --seed itself on every fairseq.
    seed = request.seed + epoch - 1 if kind == "shuffled" else request.stock_seed
    random = np.random.RandomState(seed) if dataset.shuffle else None
    lengths = dataset.lengths(np.arange(len(dataset)), epoch)
    indices = stock_order(lengths, kind, random)
    indices = indices[is_kept[indices]]
    return Sorted.of(indices, longest(lengths)[indices])


def _by_length(
    dataset: DatasetView, request: Request, epoch: int, counts: np.ndarray
) -> Sorted:
    parts = ((rows, dataset.lengths(rows, epoch)) for rows in blocks(0, len(dataset)))
    return by_length(parts, len(dataset), key_of(request.seed, epoch))


def _shuffled(
    dataset: DatasetView, request: Request, epoch: int, counts: np.ndarray
) -> Sorted:
    """A loader shuffles only where it has no budget of tokens, so widths are 0."""
    size = len(dataset)
    indices = permute(np.arange(size), size, key_of(request.seed, epoch))
    return Sorted.of(indices, np.zeros(size, np.int8))


def _given(
    dataset: DatasetView, request: Request, epoch: int, counts: np.ndarray
) -> Sorted:
    widths = np.zeros(len(dataset), np.int8 if request.max_tokens is None else np.int32)
    if request.max_tokens is not None:
        for rows in blocks(0, len(dataset)):
            widths[rows] = longest(dataset.lengths(rows, epoch))
    return Sorted.of(np.arange(len(dataset)), widths)


#: Each returns the rows to plan, in order. Those of --batch-order also fill ``counts``.
_ORDERS = {
    Order.COMPACT: _compact,
    Order.STOCK: _stock,
    Order.BY_LENGTH: _by_length,
    Order.SHUFFLED: _shuffled,
    Order.GIVEN: _given,
}


def _without_short_last(
    batches: Batches, dataset: DatasetView, request: Request, epoch: int
) -> Batches:
    """Leave out the last batch, or each corpus's last, if it has room for a row."""
    indices, bounds, owners = batches
    sizes = np.diff(bounds)
    is_kept = np.ones(len(sizes), bool)
    corpora = np.zeros(len(sizes), int) if owners is None else owners
    for last in np.flatnonzero(np.diff(corpora, append=-1)):
        rows, width = indices[bounds[last] : bounds[last + 1]].astype(np.int64), 0
        if request.max_tokens is not None:
            width = int(longest(dataset.lengths(rows, epoch)).max())
        own = request.within(dataset.budgets[corpora[last]])
        is_kept[last] = not own.has_room(len(rows), width)
    return Batches(
        indices[is_kept.repeat(sizes)],
        offsets_of(sizes[is_kept]),
        None if owners is None else owners[is_kept],
    )
