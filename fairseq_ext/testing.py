"""Checking a dataset against what fairseq relies on."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch
from fairseq.data import FairseqDataset, data_utils

from fairseq_ext.core.lengths import NO_TENSOR, evenly, longest
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import digest, leaves, measure

__all__ = ["check_dataset"]


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


@contextlib.contextmanager
def _doing(what: str) -> Iterator[None]:
    """Report any error in the block as a failed check of ``what``."""
    try:
        yield
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"{what} failed: {error!r}") from error


class _StrictPickler(pickle.Pickler):
    """As strict as a spawned worker's, except that a dataset's class may be local."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, torch.utils.data.Dataset):
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


def _pickled_copy(dataset: Any) -> Any:
    buffer = io.BytesIO()
    _StrictPickler(buffer).dump(dataset)
    return pickle.loads(buffer.getvalue())


def check_dataset(dataset: Any, *, max_rows: int = 256) -> None:
    """Raise an ``AssertionError`` that names the first breach of fairseq's contract.

    It works on any ``FairseqDataset``, over two epochs and up to ``max_rows`` rows,
    and leaves the dataset at the epoch that it had.
    """
    _require(isinstance(dataset, FairseqDataset), "it is not a FairseqDataset")
    with _doing("hashing, which fairseq's iterator cache needs,"):
        hash(dataset)
    if _traits_of(dataset).unsized:
        _check_stream(dataset, max_rows)
        return
    epoch = getattr(dataset, "epoch", 1)
    try:
        first, second = (_check_epoch(dataset, e, max_rows) for e in (1, 2))
        _require(
            first == _check_epoch(dataset, 1, max_rows),
            "going back to epoch 1 gives other rows, so a resumed run would differ",
        )
    finally:
        dataset.set_epoch(epoch)
    if first != second:
        _require(
            not getattr(dataset, "can_reuse_epoch_itr_across_epochs", False),
            "its rows differ by epoch, but it lets fairseq reuse the iterator, whose "
            "workers never hear set_epoch: set can_reuse_epoch_itr_across_epochs False",
        )
        _require(
            getattr(dataset, "varies_by_epoch", True),
            "its rows differ by epoch: set varies_by_epoch = True",
        )


def _check_stream(dataset: Any, max_rows: int) -> None:
    def head(stream: Any) -> str:
        return digest(
            sample for _, sample in zip(range(max_rows), stream, strict=False)
        )

    with _doing("reading the stream again, and after pickling,"):
        passes = {
            head(dataset),
            head(dataset),
            head(_pickled_copy(dataset)),
        }
    _require(len(passes) == 1, "the stream gives other rows when it starts again")


def _read(dataset: Any, rows: list[int], seed: int) -> list[Any]:
    if getattr(dataset, "supports_prefetch", False):
        dataset.prefetch(rows)
    with seeded(seed), _doing("reading rows by index"):
        return [dataset[row] for row in rows]


def _check_epoch(dataset: Any, epoch: int, max_rows: int) -> str:
    dataset.set_epoch(epoch)
    size = len(dataset)
    _check_order(dataset, size)
    with _doing("collating an empty batch, as a short shard needs,"):
        empty = dataset.collater([])
    _require(isinstance(empty, dict) and not empty, "collater([]) must return {}")
    rows = evenly(size, max_rows).tolist()
    samples = _read(dataset, rows, 0)
    content = digest(samples)
    dataset.set_epoch(epoch)
    _require(
        digest(_read(dataset, rows[::-1], 1)[::-1]) == content,
        "a second read gives other rows: they must follow from seed, epoch and index",
    )
    if hasattr(dataset, "__getitems__"):
        _require(
            digest(dataset.__getitems__(rows)) == content,
            "__getitems__ and __getitem__ give different rows",
        )
    with _doing("pickling, which spawned workers need,"):
        copy = _pickled_copy(dataset)
    _require(digest(_read(copy, rows, 0)) == content, "a pickled copy gives other rows")
    if rows:
        _check_sizes(dataset, rows, samples)
        last = -1 if _traits_of(dataset).one_corpus else -8
        _check_batch(dataset, rows[last:], samples[last:])
    return content


def _traits_of(dataset: Any) -> Traits:
    return dataset.traits if isinstance(dataset, DatasetView) else Traits()


def _check_order(dataset: Any, size: int) -> None:
    orders = []
    for _ in range(2):
        with data_utils.numpy_seed(1), _doing("ordered_indices"):
            orders.append(np.asarray(dataset.ordered_indices()))
    _require(orders[0].dtype == np.int64, "ordered_indices must return int64")
    _require(
        np.array_equal(np.sort(orders[0]), np.arange(size)),
        "ordered_indices must hold every index once",
    )
    _require(
        np.array_equal(orders[0], orders[1]),
        "ordered_indices differs under one NumPy seed",
    )


def _check_sizes(dataset: Any, rows: list[int], samples: list[Any]) -> None:
    indices = np.array(rows)
    with _doing("num_tokens and size"):
        costs = np.array([dataset.num_tokens(row) for row in rows])
        dataset.size(rows[0])
    with contextlib.suppress(NotImplementedError):
        _require(
            np.array_equal(dataset.num_tokens_vec(indices), costs),
            "num_tokens_vec and num_tokens disagree",
        )
    measured = measure(samples)
    if NO_TENSOR not in measured:
        for at in np.flatnonzero(longest(measured) > costs):
            raise AssertionError(
                f"row {rows[at]} has a length of {longest(measured)[at]}, but "
                f"num_tokens says {costs[at]}, so batches would exceed --max-tokens"
            )
    # Leave one row out: given all its rows, a weighted mix would adopt the limit.
    limit, indices = int(np.median(costs)), indices[: len(dataset) - 1]
    if not len(indices):
        return
    with _doing("filter_indices_by_size"):
        kept, rejected = dataset.filter_indices_by_size(indices, limit)
    _require(
        sorted([*np.asarray(kept).tolist(), *rejected]) == indices.tolist(),
        "filter_indices_by_size must keep or reject each index",
    )
    if _traits_of(dataset).steered:
        return  # batch_by_size refuses a steered mix.
    if _traits_of(dataset).one_corpus:
        indices = indices[
            dataset.corpus_of(indices, dataset.epoch).argsort(kind="stable")
        ]
    with _doing("batch_by_size"):
        batches = dataset.batch_by_size(indices, max_tokens=2 * int(costs.max()) + 1)
    _require(
        [int(row) for batch in batches for row in batch] == indices.tolist(),
        "batch_by_size drops, repeats or reorders rows",
    )


def _check_batch(dataset: Any, rows: list[int], samples: list[Any]) -> None:
    with _doing("collater"):
        batch = dataset.collater(samples)
    for path, leaf in leaves(batch):
        _require(
            not isinstance(leaf, np.ndarray),
            f"{path!r} of a batch is an array, which never reaches the GPU",
        )
    if isinstance(batch, dict) and "net_input" in batch and "id" in batch:
        _require(
            sorted(batch["id"].tolist()) == rows,
            f"a batch of rows {rows} has ids {batch['id'].tolist()}: each id must be "
            "the row's index in this dataset",
        )
