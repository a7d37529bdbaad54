import math
from collections import Counter

import numpy as np
import pytest
import torch
from fairseq import data
from fairseq.data.indexed_dataset import IndexedCachedDataset
from fairseq.tasks import FairseqTask

from fairseq_ext import ConcatDataset, DatasetView, MappedDataset, TranslationCollator
from support.corpora import (
    assert_same,
    make_dictionary,
    origins,
    pair_dataset,
    sentences,
    write_rows,
)


def stock_epochs(dataset, epochs, **arguments):
    """Run a dataset as a user's own task would, under fairseq's own iterator."""
    task = FairseqTask(None)
    for epoch in range(1, epochs + 1):
        iterator = task.get_batch_iterator(dataset, epoch=epoch, **arguments)
        assert iterator.first_batch is not None
        yield list(iterator.next_epoch_itr())


def test_pair_datasets_with_whole_ratios():
    mix = ConcatDataset([pair_dataset(4), pair_dataset(4, 1)], [1, 2])
    assert (len(mix), mix.sizes.shape) == (12, (12, 2))
    assert (mix.cumulative_sizes, mix.real_sizes) == ([4, 12], [4, 4])
    assert mix.sizes.tolist() == [[len(s["source"]), len(s["target"])] for s in mix]


@pytest.mark.parametrize(
    ("sizes", "ratios", "rows"),
    [([4, 4], [1, 1.5], 10), ([100], 0.29, 29), ([4, 4], [0, 1], 4), ([0, 3], 2, 6)],
)
def test_quotas_are_exact_decimals(sizes, ratios, rows):
    mix = ConcatDataset([range(size) for size in sizes], ratios)
    assert (
        len(list(mix))
        == rows
        == ConcatDataset.cumsum(mix.datasets, mix.sample_ratios)[-1]
    )


@pytest.mark.parametrize(
    "ratios", [[1], [1, -1], [1, math.nan], [1, math.inf], {"a": 1}]
)
def test_a_bad_ratio_names_its_corpus(ratios):
    with pytest.raises(ValueError, match="corpus 'news'"):
        ConcatDataset({"a": [1], "news": [2]}, ratios)


def test_whole_ratios_keep_stocks_index_order_however_they_nest():
    def build(cls):
        return cls([cls([["a", "b"], ["c"]], [1, 2]), ["d", "e"]], [2, 3])

    stock = build(data.ConcatDataset)
    assert list(build(ConcatDataset)) == [stock[i] for i in range(len(stock))]


def test_ids_are_outermost_and_corpus_follows_the_reordering():
    mix = ConcatDataset({"a": pair_dataset(4), "b": pair_dataset(4, 1)})
    batch = mix.collater([mix[i] for i in range(8)])
    assert sorted(batch["id"].tolist()) == list(range(8))
    assert origins([batch]) == [divmod(i, 4) for i in batch["id"].tolist()]
    assert batch["corpus"].tolist() == (batch["id"] // 4).tolist()
    assert mix.corpus_names == ["a", "b"]


def test_attr_and_extra_collater_arguments_reach_the_member():
    first, second = pair_dataset(2), pair_dataset(2)
    second.domain = "news"
    mix = ConcatDataset([first, second], [1.5, 1])
    assert [mix.attr("domain", i) for i in range(5)] == [None] * 3 + ["news"] * 2
    batch = mix.collater([mix[0]], pad_to_length={"source": 30, "target": 31})
    assert batch["target"].shape == (1, 31)


def test_members_that_pad_differently_need_a_collator():
    mix = ConcatDataset(
        {"left": pair_dataset(4), "right": pair_dataset(4, left_pad_source=False)}
    )
    with pytest.raises(ValueError, match=r"'left' and 'right'.*left_pad_source"):
        mix.collater([mix[0], mix[5]])
    mix = mix.collate(TranslationCollator(make_dictionary()))
    assert mix.collater([mix[0], mix[5]])["nsentences"] == 2


def test_members_with_other_dictionaries_are_refused():
    other = pair_dataset(4)
    other.tgt_dict = make_dictionary(words=10)
    mix = ConcatDataset([pair_dataset(4), other])
    with pytest.raises(ValueError, match="dictionaries"):
        mix.collater([mix[0]])


def test_equal_lengths_are_mixed_and_regrouped_each_epoch():
    mix = ConcatDataset([pair_dataset(32, seed, (5, 5)) for seed in (0, 1)])
    first, second = stock_epochs(mix, 2, max_sentences=16)
    assert all(len(set(batch["corpus"].tolist())) == 2 for batch in first)
    groups = [{frozenset(b["id"].tolist()) for b in epoch} for epoch in (first, second)]
    assert not groups[0] & groups[1]


def test_members_that_do_not_shuffle_keep_ties_in_order():
    mix = ConcatDataset([pair_dataset(5, 0, (5, 5), shuffle=False)], 2)
    assert mix.ordered_indices().tolist() == list(range(10))
    assert mix.can_reuse_epoch_itr_across_epochs


class ReportsEpoch(data.FairseqDataset):
    epoch = 0

    def __len__(self):
        return 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_rows_hear_the_epoch_with_any_number_of_workers(workers):
    mix = MappedDataset(ConcatDataset([ReportsEpoch()], 2), lambda epoch: epoch)
    epochs = stock_epochs(mix, 3, max_sentences=2, num_workers=workers)
    assert [set(torch.cat(found).tolist()) for found in epochs] == [{1}, {2}, {3}]


def test_a_short_shard_is_an_empty_dict_without_calling_the_collator():
    def collate(samples):
        assert samples
        return {"rows": samples}

    mix = ConcatDataset([range(6)]).collate(collate)
    [found] = stock_epochs(mix, 1, max_sentences=2, num_shards=2, shard_id=1)
    assert [len(batch) for batch in found] == [1, 0]
    assert found[1] == {}


def test_an_odd_last_batch_is_kept_on_every_fairseq():
    mix = ConcatDataset([pair_dataset(20)])
    [found] = stock_epochs(mix, 1, max_tokens=1000, required_batch_size_multiple=8)
    assert sum(batch["nsentences"] for batch in found) == 20


def test_prefetch_reaches_each_member_with_exactly_its_rows(tmp_path):
    members = [
        IndexedCachedDataset(
            write_rows(tmp_path / str(seed), sentences(20, seed), "cached"),
            fix_lua_indexing=True,
        )
        for seed in (0, 1)
    ]
    mix = ConcatDataset([members[0], sentences(5, 2), members[1]], [0.5, 1, 2.5])
    mix = mix.map(lambda row: {"target": row}).collate(fn_kwargs={"pad_value": 1})
    for found in stock_epochs(mix, 2, max_sentences=4, num_shards=2, shard_id=0):
        seen = origins(found)
        for seed, member in enumerate(members):
            assert set(member.cache_index) == {row for s, row in seen if s == seed}


def test_a_subclass_with_its_own_getitem_is_never_bypassed():
    class Doubled(ConcatDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    inner = Doubled([[1, 2], [3]])
    assert inner.__getitems__([0, 2]) == [2, 6]
    assert list(ConcatDataset([inner.map(lambda x: x + 1)], 2)) == [3, 5, 7] * 2


def test_setting_the_epoch_leaves_our_inner_datasets_alone():
    class Epochs(DatasetView):
        def __len__(self):
            return 1

        def fetch(self, indices, epoch):
            return [epoch] * len(indices)

    shared = Epochs()
    train, valid = ConcatDataset([shared]), ConcatDataset([shared])
    train.set_epoch(7)
    assert (train[0], valid[0], shared[0]) == (7, 1, 1)

    class Fixed(Epochs):
        def fetch(self, indices, epoch):
            return list(indices)

    assert (train.varies_by_epoch, Fixed().varies_by_epoch) == (True, False)


def test_batches_equal_stocks_for_the_same_rows():
    stock = pair_dataset(30)
    mix = ConcatDataset([stock])
    for rows in mix.batch_by_size(mix.ordered_indices(), max_tokens=60):
        assert_same(
            mix.collater(mix.__getitems__(rows)),
            stock.collater([stock[i] for i in rows]),
        )


def test_fixed_batch_shapes_survive():
    members = [pair_dataset(40, seed, num_buckets=2) for seed in (0, 1)]
    mix = ConcatDataset(members)
    widths = {width for member in members for _, width in member.get_batch_shapes()}
    assert {width for _, width in mix.get_batch_shapes()} == widths
    found = mix.batch_by_size(mix.ordered_indices(), max_tokens=100)
    assert sorted(np.concatenate(found)) == list(range(80))


def test_fairseqs_own_concat_is_planned_without_asking_each_row():
    calls = Counter()

    class Counting(data.LanguagePairDataset):
        def num_tokens(self, index):
            calls["rows"] += 1
            return super().num_tokens(index)

    member = pair_dataset(1000)
    member.__class__ = Counting
    mix = ConcatDataset([data.ConcatDataset([member, member], [1, 2])])
    assert mix.sizes.tolist() == member.sizes.tolist() * 3
    assert calls["rows"] < 50


def test_a_row_over_the_budget_is_named():
    mix = ConcatDataset({"a": [torch.ones(3)], "news": [torch.ones(2), torch.ones(12)]})
    with pytest.raises(
        ValueError, match="'news', row 1 has 12 tokens, more than .* 10"
    ):
        mix.batch_by_size(mix.ordered_indices(), max_tokens=10)


def test_indices_out_of_range():
    mix = ConcatDataset([[1, 2, 3]])
    assert mix[-1] == 3
    with pytest.raises(IndexError, match="index 3 is out of range"):
        mix[3]
