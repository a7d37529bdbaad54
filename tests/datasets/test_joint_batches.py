"""Batches that are collated together are those that are collated one at a time."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fairseq_ext as fx
from fairseq_ext.core.ragged import Ragged, offsets_of, part_of
from fairseq_ext.samples.joint import Cuts, divided
from fairseq_ext.samples.padding import pad_collate
from fairseq_ext.samples.portable import Parcel
from fairseq_ext.samples.rows import Rows
from fairseq_ext.tasks.fields import PaddingCollator
from fairseq_ext.workers import Job, make_batches
from support.corpora import assert_same, make_dictionary

WORDS = make_dictionary()
COLLATORS = [
    fx.TranslationCollator(WORDS),
    fx.TranslationCollator(WORDS, left_pad_source=False, left_pad_target=True),
    fx.TranslationCollator(WORDS, pad_to_multiple=8, start_with_last=True),
    fx.TranslationCollator(WORDS, left_pad_target=True, start_with_last=True),
    fx.LanguageModelCollator(WORDS),
    fx.LanguageModelCollator(WORDS, pad_to_length=7, pad_to_rows=20),
    fx.ClassificationCollator(WORDS, add_prev_output_tokens=True),
    PaddingCollator({"source": 1, "target": -100}),
    pad_collate,
]


def tensors_in(batch):
    for value in batch.values():
        if isinstance(value, dict):
            yield from tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


@pytest.mark.parametrize("collator", COLLATORS)
@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=4), seed=st.integers(0, 99)
)
def test_each_is_the_batch_of_its_samples_alone(collator, sizes, seed):
    rng, count, cuts = np.random.default_rng(seed), sum(sizes), Cuts(sizes)
    columns = {"id": rng.permutation(count), "label": rng.integers(3, size=count)}
    for field in "source", "target":
        tokens = rng.integers(0, 30, 200).astype(np.uint16)
        starts = rng.integers(0, 190, count)
        columns[field] = Ragged(tokens, rng.integers(1, 11, count), starts)
    rows = Rows(columns)
    unpack, parts = Parcel(collator(rows, cuts=cuts)).__reduce__()
    batches = list(divided(unpack(*parts), cuts))
    assert_same(batches, [collator(list(rows[a:b])) for a, b in cuts.spans])
    tensors = [tensor for batch in batches for tensor in tensors_in(batch)]
    assert len({t.untyped_storage().data_ptr() for t in tensors}) == len(tensors)
    for tensor in tensors:
        assert tensor.dtype == torch.int64 and tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_a_subclass_that_overrides_the_call_gets_one_batch_at_a_time(folder):
    class Counting(fx.LanguageModelCollator):
        def __call__(self, samples):
            return {**super().__call__(samples), "rows": len(samples)}

    rows = fx.BinarizedDataset(folder / "a/train.de-en.de").collate(Counting(WORDS))
    batches = make_batches(rows, Job(1, 1, [np.arange(2), np.arange(3)]))
    assert [batch["rows"] for batch in batches] == [2, 3]


def test_arrays_arrive_whole_and_writable():
    arrays = [np.arange(n, dtype=t) for n in (0, 3, 9) for t in ("u1", "i8")]
    arrays += [np.arange(12).reshape(3, 4).T, np.arange(9)[::2]]
    for sent, found in zip(
        arrays, pickle.loads(pickle.dumps(Parcel(arrays))), strict=True
    ):
        assert np.array_equal(sent, found)
        assert found.flags.writeable and found.flags.aligned


@given(st.lists(st.sampled_from([0, 1, 5, 4095, 4096, 10**6, 10**10]), max_size=9))
def test_many_rows_are_found_in_their_parts(sizes):
    starts = offsets_of([*sizes, 1])
    rows = np.random.default_rng(0).integers(starts[-1], size=5000)
    rows = np.concatenate([rows, starts[:-1], np.maximum(starts - 1, 0)])
    assert np.array_equal(part_of(starts, rows), starts.searchsorted(rows, "right") - 1)
