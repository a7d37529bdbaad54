import itertools
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from fairseq.data import FairseqDataset

import fairseq_ext as fx
from fairseq_ext import transforms
from fairseq_ext.testing import check_dataset
from support.corpora import make_dictionary, pair_dataset, sentences, write_rows

Pair = namedtuple("Pair", "first second")


def test_synthetic_keeps_containers_and_clones_tensors():
    spec = OrderedDict(a=Pair(torch.zeros(2), lambda i: i * 2), b=[(lambda i: -i,)])
    rows = fx.SyntheticDataset(spec, 4)
    rows[3]["a"].first.add_(1)
    sample = rows[3]
    assert (type(sample), type(sample["a"]), sample["b"]) == (
        OrderedDict,
        Pair,
        [(-3,)],
    )
    assert (sample["a"].first.tolist(), sample["a"].second, len(list(rows))) == (
        [0, 0],
        6,
        4,
    )


def test_endless_synthetic_has_no_length_unless_in_windows():
    endless = fx.SyntheticDataset(lambda i: i)
    assert (list(itertools.islice(endless, 3)), endless[10**12]) == ([0, 1, 2], 10**12)
    with pytest.raises(TypeError, match="epoch_size"):
        len(endless)
    windows = fx.SyntheticDataset(lambda i: i, epoch_size=2)
    windows.set_epoch(3)
    assert list(windows) == [4, 5]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (({},), ValueError),
        (([[], {}],), ValueError),
        (({"a": 3},), ValueError),
        ((abs, 0), ValueError),
        ((abs, 2.0), TypeError),
        ((abs, True), TypeError),
    ],
)
def test_synthetic_refuses(arguments, error):
    with pytest.raises(error):
        fx.SyntheticDataset(*arguments)


def test_synthetic_lengths_are_believed_then_checked():
    made = []
    rows = fx.SyntheticDataset(
        lambda i: made.append(i) or torch.ones(i + 1),
        5,
        lengths=lambda i: min(i + 1, 4),
    )
    assert (rows.sizes.tolist(), made) == ([1, 2, 3, 4, 4], [])
    with pytest.raises(ValueError, match="sample 4 has length 5"):
        rows[4]


def test_default_collation_pads_ragged_fields():
    rows = [
        {
            "x": torch.tensor([1, 2]),
            "y": 0.5,
            "z": ("a", np.ones((1, 2))),
            "ids": [1],
            "no": None,
        },
        {
            "x": torch.tensor([3]),
            "y": 1.5,
            "z": ("b", np.ones((2, 2))),
            "ids": [1, 2],
            "no": None,
        },
    ]
    batch = fx.CollatingDataset(rows, fn_kwargs={"pad_value": 9}).collater(rows)
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[1, 2], [3, 9]], [0.5, 1.5])
    assert (batch["z"][0], batch["z"][1][0].tolist()) == (["a", "b"], [[1, 1], [9, 9]])
    assert (batch["ids"].tolist(), batch["no"]) == ([[1, 9], [1, 2]], None)


def test_a_users_collator_gets_a_list_and_its_arguments(tmp_path):
    rows = fx.BinarizedDataset(write_rows(tmp_path / "a", sentences(3)))
    rows = fx.CollatingDataset(
        rows, lambda s, a, b: (type(s), len(s), a, b), fn_args=[1], fn_kwargs={"b": 2}
    )
    assert rows.collater(rows.__getitems__([0, 1])) == (list, 2, 1, 2)


def test_slices_that_meet_share_no_row():
    train = fx.SubsetDataset(range(2000), stop=0.9, shuffle=True)
    valid = fx.SubsetDataset(range(2000), start=0.9, shuffle=True)
    train.set_epoch(5)
    assert sorted([*train, *valid]) == list(range(2000))
    assert (len(valid), min(valid) < 100) == (200, True)
    assert list(fx.SubsetDataset(range(9), -2)) == [7, 8]
    assert len(fx.SubsetDataset(range(100), stop=0.29)) == 29
    with pytest.raises(ValueError, match="outside the 9 rows"):
        fx.SubsetDataset(range(9), stop=10)


def test_shuffled_gives_a_new_order_each_epoch_also_when_filtered():
    rows, orders = fx.ShuffledDataset(range(60)).filter(lambda n: n % 2), []
    for epoch in (1, 2, 1):
        rows.set_epoch(epoch)
        orders.append(list(rows))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(1, 60, 2))


def test_filters_count_rows_and_tokens_by_reason():
    sizes = [(1, 3), (9, 9), (2, 7), (3, 4), (2, 6)]
    rows = [{"source": torch.ones(s), "target": torch.ones(t)} for s, t in sizes]
    kept = fx.FilteredDataset(rows, min_length=2, max_length=8, max_length_ratio=3)
    assert kept.sizes.tolist() == [[3, 4], [2, 6]]
    assert kept.drops(1) == [
        ("min_length", 1, 3),
        ("max_length", 1, 9),
        ("max_length_ratio", 1, 7),
    ]


def test_zip_drops_a_row_from_every_field():
    left = fx.FilteredDataset(range(6), lambda n: n != 1).map(str)
    right = fx.FilteredDataset(range(6), lambda n: n != 4)
    assert list(fx.ZipDataset([left, right])) == [(str(n), n) for n in (0, 2, 3, 5)]


def test_zip_refuses_unequal_lengths():
    with pytest.raises(ValueError, match=r"'source' has 3 rows.*'target' has 2 rows"):
        fx.ZipDataset({"source": [1, 2, 3], "target": [1, 2]})


def every_dataset(folder):
    dictionary = make_dictionary()
    words = transforms.Words(dictionary)
    sides = [
        fx.BinarizedDataset(write_rows(folder / str(n), sentences(30, n)))
        for n in (0, 1)
    ]
    pairs = fx.ZipDataset({"source": sides[0], "target": sides[1]})
    ready = pairs.collate(fx.TranslationCollator(dictionary))
    stream = fx.StreamDataset(
        lambda: (torch.ones(n % 7 + 1) for n in itertools.count()), epoch_size=9
    )
    return {
        "binarized": sides[0],
        "zip": pairs,
        "collating": ready,
        "language model": sides[0].collate(fx.LanguageModelCollator(dictionary)),
        "concat": fx.ConcatDataset([ready, pair_dataset(7)], [0.5, 2.5]),
        "mixed": fx.MixedDataset([ready, pair_dataset(7)], [1, 2], weight_by="tokens"),
        "mapped": ready.map(
            lambda s, rng: s[rng.integers(2) :], "source", seed=1, lengths="measure"
        ),
        "noise": ready.map(transforms.WordDropout(0.3, words)).map(
            transforms.WordShuffle(2, words)
        ),
        "subset": fx.SubsetDataset(ready, 5, 20, shuffle=True),
        "shuffled": fx.ShuffledDataset(ready),
        "filtered": fx.FilteredDataset(ready, max_length=12),
        "cached": fx.CachedDataset(ready.map(dict)),
        "synthetic": fx.SyntheticDataset(
            {"x": lambda i: torch.ones(i % 5 + 1)}, epoch_size=8
        ),
        "endless": fx.SyntheticDataset(torch.ones(2)),
        "stream": stream,
        "filtered stream": stream.filter(max_length=4),
        "unsized stream": fx.StreamDataset(lambda: range(5)).map(str).filter(bool),
        "empty": fx.SubsetDataset(ready, 0, 0),
        "stock": pair_dataset(9),
    }


def test_every_dataset_keeps_fairseqs_contract(tmp_path):
    datasets = every_dataset(tmp_path)
    faults = {}
    for name, dataset in datasets.items():
        try:
            check_dataset(dataset)
        except AssertionError as error:
            faults[name] = error
    assert not faults
    # These read text files, and are checked in their own tests.
    elsewhere = {"AugmentedDataset", "RecordDataset", "ScalarDataset", "TextDataset"}
    exported = {name for name in fx.__all__ if name.endswith("Dataset")}
    assert exported - elsewhere <= {
        type(dataset).__name__ for dataset in datasets.values()
    }


class Sound(FairseqDataset):
    epoch = 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(3)

    def num_tokens(self, index):
        return 3

    size = num_tokens

    def set_epoch(self, epoch):
        self.epoch = epoch

    def collater(self, samples):
        return torch.stack(samples) if samples else {}


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("num_tokens", lambda self, index: 2, "exceed --max-tokens"),
        ("collater", lambda self, samples: None, "must return {}"),
        (
            "collater",
            lambda self, samples: np.ones(2) if samples else {},
            "never reaches the GPU",
        ),
        ("ordered_indices", lambda self: np.zeros(4, np.int64), "every index once"),
        ("__getitem__", lambda self, index: torch.rand(3), "second read"),
        (
            "__getitem__",
            lambda self, index: torch.ones(3) * self.epoch,
            "never hear set_epoch",
        ),
        ("__getstate__", lambda self: {"fn": lambda: 0}, "pickling"),
    ],
)
def test_check_dataset_finds_each_kind_of_fault(monkeypatch, method, broken, message):
    check_dataset(Sound())
    monkeypatch.setattr(Sound, method, broken, raising=False)
    with pytest.raises(AssertionError, match=message):
        check_dataset(Sound())
