"""What the base classes work out for a subclass, and what they leave unchanged."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fairseq_ext as fx
from fairseq_ext.corpus.routed import RowWise
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.samples.labelling import corpora_in_batch


def passing_on(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


def adding_the_epoch(method):
    @functools.wraps(method)
    def wrapper(self, indices, epoch):
        return [row + epoch for row in method(self, indices, 1)]

    return wrapper


def dataset_with(fetch):
    methods = {"__len__": lambda self: 3, "fetch": fetch}
    return type("Numbers", (fx.DatasetView,), methods)()


def fixed(self, indices, epoch):
    return indices.tolist()


def varying(self, indices, epoch):
    return (indices + epoch).tolist()


@pytest.mark.parametrize(
    "decorate",
    [
        torch.no_grad(),
        torch.inference_mode(),
        passing_on,
        lambda method: passing_on(torch.no_grad()(method)),
    ],
)
def test_a_decorator_on_fetch_does_not_decide_whether_a_dataset_varies(decorate):
    assert list(fx.CachedDataset(dataset_with(decorate(fixed)))) == [0, 1, 2]
    with pytest.raises(ValueError, match="varies by epoch"):
        fx.CachedDataset(dataset_with(decorate(varying)))


def test_a_decorator_that_may_read_the_epoch_makes_a_dataset_vary():
    assert dataset_with(adding_the_epoch(fixed)).varies_by_epoch
    assert dataset_with(torch.no_grad()(adding_the_epoch(fixed))).varies_by_epoch
    assert dataset_with(lambda *args: fixed(*args)).varies_by_epoch


def test_a_length_limit_gives_a_copy_and_leaves_the_mix_as_it_was():
    rows = [torch.ones(length) for length in range(1, 11)]
    mix = fx.MixedDataset({"a": rows, "b": rows[:4]}, [1, 1], epoch_size=20)
    before = mix.sizes.tolist()
    limited = mix.within_limits(5)
    limited.set_epoch(3)
    assert (len(limited), limited.sizes.max()) == (20, 5)
    assert [drop.rows for drop in limited.drops(3)] == [5]
    assert (mix.epoch, mix.sizes.tolist(), mix.drops(1)) == (1, before, [])
    assert limited.within_limits(8).sizes.max() == 8
    assert mix.within_limits(10) is mix


@dataclass
class Item:
    index: int
    length: int


def longest_first(samples):
    ranked = sorted(samples, key=lambda sample: -sample.length)
    return {"id": torch.tensor([sample.index for sample in ranked])}


def corpora_of(samples, corpora):
    batch = longest_first(samples)
    return corpora_in_batch(batch, samples, np.array(corpora), longest_first).tolist()


def test_a_rows_corpus_is_found_or_refused_when_ids_repeat():
    rows = [(7, 1), (7, 2), (3, 9)]
    objects = [SimpleNamespace(index=index, length=length) for index, length in rows]
    assert corpora_of(objects, [0, 0, 1]) == [1, 0, 0]
    assert corpora_of([Item(*row) for row in rows], [0, 1, 2]) == [2, 1, 0]
    with pytest.raises(ValueError, match="cannot tell the corpus of each row"):
        corpora_of(objects, [0, 1, 2])


class OneTargetCounts(RowWise):
    own_traits = Traits(omits_padding=True)

    def lengths(self, indices, epoch):
        return self.inner.lengths(indices, epoch) | {"target": np.ones_like(indices)}


def test_a_filtered_stream_keeps_the_lengths_that_it_states():
    rows = [dict.fromkeys(["source", "target"], torch.ones(n)) for n in (2, 9, 3, 4, 5)]
    stream = OneTargetCounts(fx.StreamDataset(rows, epoch_size=2))
    kept = fx.FilteredDataset(stream, max_length=5)
    assert kept.sizes.tolist() == [[2, 1], [3, 1]]
    assert kept.drops(1) == [("max_length", 1, 1)]
    kept.set_epoch(2)
    assert kept.sizes.tolist() == [[4, 1], [5, 1]]
