import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch

from fairseq_ext import ConcatDataset, MappedDataset

Point = namedtuple("Point", "x y")


def add(*values):
    return sum(values)


@pytest.mark.parametrize(
    ("sample", "columns", "expected"),
    [
        (3, (), 3),
        ((1, 2, 4), (1,), (1, 2, 4)),
        ((1, 2, 4), ([2, 0],), (2, 5)),
        ([1, 2, 4], ([0, -1, 1],), [7]),
        ((1, 2, 4), ([0, 1], 2), (1, 2, 3)),
        ((1, 2, 4), ([0, 1], [0]), (3, 2, 4)),
        ((1, 2), ([0, 1], -1), (1, 2, 3)),
        (Point(1, 2), ([0, 1], 1), Point(1, 3)),
        ({"a": 1, "b": 2, "c": 4}, (["c", "a"],), {"b": 2, "c": 5}),
        ({"a": 1, "b": 2}, (("a", "b"), "sum"), {"a": 1, "b": 2, "sum": 3}),
    ],
)
def test_columns(sample, columns, expected):
    result = MappedDataset([sample], add, *columns)[0]
    assert (result, type(result)) == (expected, type(expected))


def test_extra_arguments():
    mapped = MappedDataset(
        [1], lambda x, y, *, z: (x, y, z), fn_args=[2], fn_kwargs={"z": 3}
    )
    assert mapped[0] == (1, 2, 3)


def test_nesting_levels():
    rows = [[[1, 2], [3]]]
    assert MappedDataset(rows, len, nesting_level=1)[0] == [2, 1]
    assert MappedDataset(rows, str, nesting_level=2)[0] == [["1", "2"], ["3"]]
    assert MappedDataset([[[1], 2]], str, nesting_level=-1)[0] == [["1"], "2"]
    with pytest.raises(IndexError, match="deeper"):
        MappedDataset(rows, str, nesting_level=3)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"nesting_level": -2},
        {"output_col": 0},
        {"input_col": 0, "output_col": [0, 1]},
        {"input_col": [0, 0]},
        {"lengths": "longer"},
    ],
)
def test_bad_options_fail_at_construction(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        MappedDataset([(1, 2)], add, **options)


def test_a_map_that_edits_in_place_changes_nothing():
    def edit(sample):
        sample["tokens"] += 1
        sample["list"].append(1)
        return sample

    stored = [{"tokens": torch.zeros(2), "list": []}]
    mapped = MappedDataset(stored, edit)
    assert [(mapped[0]["tokens"].sum(), mapped[0]["list"]) for _ in "ab"] == [
        (2, [1])
    ] * 2
    assert (stored[0]["tokens"].sum(), stored[0]["list"]) == (0, [])


def test_rng_is_keyed_by_seed_epoch_and_row():
    def draws(seed, epoch, **options):
        def one(sample, rng):
            return [r.random() for r in rng] if options else rng.random()

        mapped = MappedDataset([0, 0, 0], one, seed=seed, **options)
        mapped.set_epoch(epoch)
        assert mapped.__getitems__([2, 1, 0])[::-1] == list(mapped)
        return list(mapped)

    assert len({*draws(1, 1), *draws(1, 2), *draws(2, 1)}) == 9
    assert draws(1, 2) == draws(1, 2, batched=True)


def test_a_batched_map_is_called_once_and_may_not_drop_rows():
    calls = []
    mapped = MappedDataset(
        [(1, 2), (3, 4)], lambda a, b: calls.append(a) or b, [0, 1], batched=True
    )
    assert (mapped.__getitems__([0, 1]), calls) == ([(2,), (4,)], [[1, 3]])
    with pytest.raises(ValueError, match="one result for each"):
        MappedDataset([1, 2], lambda rows: rows[1:], batched=True).__getitems__([0, 1])


def test_a_closure_over_its_own_dataset_pickles():
    holder = {}
    holder["rows"] = MappedDataset([1, 2], lambda x: x + len(holder["rows"]))
    assert list(pickle.loads(pickle.dumps(holder["rows"]))) == [3, 4]


PAIRS = [{"source": torch.arange(n), "target": torch.arange(3)} for n in (2, 5)]


def double(tokens):
    return tokens.repeat(2)


@pytest.mark.parametrize(
    "lengths",
    ["measure", lambda n: 2 * n, lambda fields: {"source": 2 * fields["source"]}],
)
def test_declared_lengths_are_reported(lengths):
    mapped = MappedDataset(PAIRS, double, "source", lengths=lengths)
    assert mapped.sizes.tolist() == [[4, 3], [10, 3]]
    assert len(mapped[1]["source"]) == 10


@pytest.mark.parametrize("lengths", ["same", "at_most", lambda n: n + 2])
def test_a_breach_names_the_map_once_batches_are_planned(lengths):
    mix = ConcatDataset([MappedDataset(PAIRS, double, "source", lengths=lengths)], 1.5)
    assert len(mix[1]["source"]) == 10
    mix.ordered_indices()
    with pytest.raises(
        ValueError, match=r"map double .* length of (4|10).*lengths='measure'"
    ):
        pickle.loads(pickle.dumps(mix)).__getitems__([0, 1])


def test_shrinking_needs_at_most():
    def first(tokens):
        return tokens[:1]

    shrunk = MappedDataset(PAIRS, first, "source", lengths="at_most")
    assert (shrunk.num_tokens(1), len(shrunk[1]["source"])) == (5, 1)
    same = MappedDataset(PAIRS, first, "source")
    same.ordered_indices()
    with pytest.raises(ValueError, match="map first"):
        same[1]


def test_measured_noise_is_measured_for_each_epoch():
    mapped = MappedDataset(
        range(20),
        lambda _, rng: np.ones(rng.integers(1, 50)),
        seed=1,
        lengths="measure",
    )
    for epoch in (1, 2, 3):
        mapped.set_epoch(epoch)
        assert mapped.sizes.tolist() == [len(row) for row in mapped]


def test_a_row_without_tensors_has_length_one():
    assert MappedDataset(["some text"], str.split).sizes.tolist() == [1]
