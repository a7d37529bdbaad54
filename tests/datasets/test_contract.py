"""What the base classes work out for a subclass, and what they leave unchanged."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fairseq_ext as fx
from fairseq_ext.corpus.length_limit import LengthLimit
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.planning.length_limit import within_limit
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
    assert not dataset_with(lambda *args: fixed(*args)).varies_by_epoch


@pytest.mark.parametrize(
    "use",
    [
        lambda row, epoch: row + epoch,
        lambda row, epoch: {"row": row, "epoch": epoch},
        lambda row, epoch: f"{row} in {epoch}",
        lambda row, epoch: row if epoch == 1 else -row,
        lambda row, epoch: np.random.default_rng([epoch, row]).random(),
        lambda row, epoch: hash((row, epoch)),
        lambda row, epoch: torch.full((1,), epoch),
    ],
)
def test_any_use_of_the_epoch_makes_a_dataset_vary(use):
    rows = dataset_with(lambda self, indices, epoch: [use(n, epoch) for n in indices])
    assert rows.varies_by_epoch


def test_a_dataset_that_uses_the_epoch_for_one_rare_row_is_not_frozen():
    class Rare(fx.DatasetView):
        def __len__(self):
            return 1000

        def fetch(self, indices, epoch):
            return [epoch if index == 1 else 0 for index in indices.tolist()]

    class Sum(Rare):
        def fetch(self, indices, epoch):
            return [1 + value for value in super().fetch(indices, epoch)]

    for kind in Rare, Sum:
        with pytest.raises(ValueError, match="Set varies_by_epoch = True"):
            list(fx.CachedDataset(kind()))


def test_a_length_limit_gives_a_copy_and_leaves_the_mix_as_it_was():
    rows = [torch.ones(length) for length in range(1, 11)]
    mix = fx.MixedDataset({"a": rows, "b": rows[:4]}, [1, 1], epoch_size=20)
    before = mix.sizes.tolist()
    limited = within_limit(mix, LengthLimit(5), True)
    limited.set_epoch(3)
    assert (len(limited), limited.sizes.max()) == (20, 5)
    assert [drop.rows for drop in limited.drops(3)] == [5]
    assert (mix.epoch, mix.sizes.tolist(), mix.drops(1)) == (1, before, [])
    assert within_limit(mix, LengthLimit(10), True) is mix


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


class OneTargetCounts(SameRows):
    own_traits = Traits(omits_padding=True)

    def lengths_of_uses(self, indices, uses):
        return self.inner.lengths_of_uses(indices, uses) | {
            "target": np.ones_like(indices)
        }


def test_a_filtered_stream_keeps_the_lengths_that_it_states():
    rows = [dict.fromkeys(["source", "target"], torch.ones(n)) for n in (2, 9, 3, 4, 5)]
    stream = OneTargetCounts(fx.StreamDataset(rows, epoch_size=2))
    kept = fx.FilteredDataset(stream, max_length=5)
    assert kept.sizes.tolist() == [[2, 1], [3, 1]]
    assert kept.drops(1) == [("max_length", 1, 1)]
    kept.set_epoch(2)
    assert kept.sizes.tolist() == [[4, 1], [5, 1]]


def test_a_wrapper_that_deletes_its_epoch_keeps_its_rows():
    class EveryNth(fx.Wrapper):
        def __init__(self, dataset, step):
            super().__init__(dataset)
            self.step = step

        def __len__(self):
            return len(self.children[0]) // self.step

        def route(self, indices, epoch):
            del epoch
            return 0, indices * self.step

        def with_children(self, children):
            return EveryNth(*children, self.step)

    rows = EveryNth(range(12), 2).filter(lambda n: n % 4 == 0)
    assert (list(rows), rows.varies_by_epoch) == ([0, 4, 8], False)


def test_a_list_of_numbers_has_its_length():
    long = [{"input_ids": [5] * 100, "label": 1, "words": ["a"] * 200}] * 40
    short = [{"input_ids": [6] * 10, "label": 0, "words": []}] * 400
    loader = fx.BatchLoader(long, max_tokens=512, collate_fn=len)
    assert list(loader) == [5] * 8
    mix = fx.MixedDataset([long, short], [1, 1], weight_by="tokens")
    assert sum(row["label"] for row in mix) == 40 == len(mix) - 400
