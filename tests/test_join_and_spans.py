"""The transforms ``Join`` and ``SpanMask``."""

import itertools
import pickle
import re

import numpy as np
import pytest
import torch
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext import (
    BatchLoader,
    ConcatDataset,
    MappedDataset,
    MixedDataset,
    SubsetDataset,
    ZipDataset,
)
from fairseq_ext.testing import check_dataset
from fairseq_ext.transforms import Append, Join, Prepend, SpanMask, Truncate, Words

EOS, FIRST = 2, 10


def numbered(count, first=FIRST):
    """Pairs of uneven lengths, in which every token is the row's own number."""
    numbers = range(first, first + count)
    return ZipDataset(
        {
            "source": [torch.tensor([n] * (1 + n % 3) + [EOS]) for n in numbers],
            "target": [torch.tensor([n] * (1 + n % 5) + [EOS]) for n in numbers],
        }
    )


def members(sample):
    """Return the rows of a join, having checked that both sides hold them whole."""
    source, target = ([t for t in sample[f].tolist() if t != 5] for f in FIELDS)
    rows = [row for row, _ in itertools.groupby(source[:-1])]
    assert source == [n for n in rows for _ in range(1 + n % 3)] + [EOS]
    assert target == [n for n in rows for _ in range(1 + n % 5)] + [EOS]
    return rows


FIELDS = "source", "target"


def joins(dataset, epoch=1):
    indices = np.arange(len(dataset))
    samples = dataset.fetch(indices, epoch)
    for field in FIELDS:
        lengths = dataset.lengths(indices, epoch)[field]
        assert lengths.tolist() == [len(sample[field]) for sample in samples]
        assert (lengths <= dataset.max_lengths(indices)[field]).all()
    return list(map(members, samples))


def test_a_share_of_rows_gets_the_next_rows_anew_in_each_epoch():
    rows = numbered(2000).map(Join(0.3))
    check_dataset(rows, max_rows=32)
    first, second = joins(rows), joins(pickle.loads(pickle.dumps(rows)), 2)
    assert first != second == joins(rows, 2)
    for number, found in enumerate(first, FIRST):
        assert found == list(range(number, number + len(found)))
    shares = np.bincount(list(map(len, first))) / 2000
    assert shares == pytest.approx([0, 0.7, 0.1, 0.1, 0.1], abs=0.025)
    assert members(rows[17]) == first[17]


def test_a_join_ends_with_its_corpus():
    mix = ConcatDataset([numbered(3), numbered(2, 20)])
    expected = [[10, 11, 12], [11, 12], [12], [20, 21], [21]]
    assert joins(mix.map(Join(1, 3))) == expected
    assert joins(SubsetDataset(mix, 0, 5).map(Join(1, 3))) == expected


@given(
    st.lists(st.sampled_from(["odd", "slice", "short", "tag", "mix"]), max_size=4),
    st.integers(0, 4),
)
def test_a_join_takes_the_next_kept_rows_wherever_it_stands(steps, place):
    def built(join):
        rows = numbered(40)
        for step in [*steps[:place], "join", *steps[place:]]:
            if step == "odd":
                rows = rows.filter(lambda sample: sample["target"][0] % 2)
            elif step == "slice":
                rows = SubsetDataset(rows, 0.1, 0.8)
            elif step == "short":
                rows = rows.filter(min_length={"target": 3})
            elif step == "tag" and "join" in done:
                rows = rows.map(Prepend(5))
            elif step == "mix":
                rows = ConcatDataset([rows])
            elif step == "join" and join:
                rows = rows.map(join)
            done.append(step)
        return rows

    done = []
    kept = [row for [row] in joins(built(None))]
    done = []
    assert joins(built(Join(1, 3))) == [kept[at : at + 3] for at in range(len(kept))]


@pytest.mark.parametrize(
    "limited",
    [
        lambda rows: rows.filter(max_length=8),
        lambda rows: rows.map(Truncate(8)).map(Truncate(8, field="target")),
    ],
)
def test_a_join_stops_short_of_a_later_limit(limited):
    rows = limited(numbered(60).map(Join(1, 4)).map(Prepend(5, field="target")))
    found = joins(rows)
    assert [first for first, *_ in found] == list(range(FIRST, FIRST + 60))
    assert rows.sizes.max() == 8
    assert set(map(len, found)) == {1, 2, 3}


@pytest.mark.parametrize(
    "mixed",
    [
        lambda rows: rows,
        lambda rows: ConcatDataset([rows], [1.0]),
        lambda rows: MixedDataset([rows], [1], epoch_size=60),
    ],
)
def test_no_row_is_lost_to_the_token_budget(mixed):
    rows = mixed(numbered(60).map(Join(1, 4))).collate(list)
    found = [members(s) for batch in BatchLoader(rows, max_tokens=8) for s in batch]
    assert sorted(first for first, *_ in found) == list(range(FIRST, FIRST + 60))
    assert max(map(len, found)) > 1


def test_a_dropped_row_counts_with_its_own_tokens():
    def drops(rows):
        odd = rows.filter(lambda sample: sample["target"][0] % 2)
        return odd.filter(max_length=5).filter(min_length={"target": 3}).drops(1)

    assert drops(numbered(60).map(Join(0.5))) == drops(numbered(60))


def test_rows_that_cannot_be_joined_are_refused():
    with pytest.raises(ValueError, match="end in end-of-sentence"):
        numbered(3).map(Append(5, eos=None)).map(Join(0.1))
    with pytest.raises(ValueError, match="rows of tokens alone.*'label'"):
        ZipDataset({"source": [torch.tensor([EOS])], "label": [1]}).map(Join(0.1))
    with pytest.raises(ValueError, match="rows stay the same"):
        SubsetDataset(ConcatDataset([numbered(9)], [0.5]), 1).map(Join(0.1))
    for rows in (1, [3, 2], [2, 3, 4], 65):
        with pytest.raises(ValueError, match="rows must be"):
            Join(0.1, rows)


def test_rows_with_no_end_are_joined_as_they_are():
    rows = MappedDataset([torch.tensor([7]), torch.tensor([8])], Join(1, eos=None))
    assert [row.tolist() for row in rows] == [[7, 8], [8]]


def span_masked(lines, p, **options):
    dictionary = Dictionary(extra_special_symbols=["<mask>"])
    rows = [dictionary.encode_line(line).long() for line in lines]
    mask = SpanMask(p, Words(dictionary), dictionary.index("<mask>"), **options)
    dataset = MappedDataset(rows, mask)
    batch = dataset.__getitems__(range(len(lines)))
    assert dataset.sizes.tolist() == [len(row) for row in batch]
    assert torch.equal(dataset[len(lines) - 1], batch[len(lines) - 1])
    return [" ".join(dictionary[i] for i in row) for row in batch]


@given(st.lists(st.integers(0, 14), min_size=1, max_size=5), st.integers(0, 10))
def test_each_span_of_whole_words_becomes_one_mask(sizes, tenths):
    lines = [" ".join(["<BT>", *(f"▁{n} x y" for n in range(size))]) for size in sizes]
    lines.append("▁0 ▁1")  # So that the dictionary is SentencePiece's.
    masked = span_masked(lines, tenths / 10)
    for size, line, after in zip(sizes, lines, masked, strict=False):
        assert after.startswith("<BT>") and "<mask> <mask>" not in after
        pattern = after.replace(" <mask>", r"( ▁\d+ x y)+")
        assert re.fullmatch(pattern, f"{line} </s>")
        assert abs(size - after.count("▁") - size * tenths / 10) < 1


@pytest.mark.parametrize("length", [1, 3.5])
def test_spans_have_poisson_lengths_and_fall_anywhere(length):
    line = " ".join(map(str, range(400)))
    spans, gone = [], np.zeros(400)
    for after in span_masked([line] * 100, 0.3, length=length):
        kept = np.array([-1, *map(int, re.findall(r"\d+", after)), 400])
        spans += [gap for gap in np.diff(kept) - 1 if gap]
        gone += ~np.isin(np.arange(400), kept)
    assert sum(spans) == 120 * 100
    mean = length / (1 - np.exp(-length))
    assert np.mean(spans) == pytest.approx(mean, rel=0.04)
    assert spans.count(1) / len(spans) == pytest.approx(
        mean / np.exp(length), abs=0.025
    )
    assert gone.reshape(4, -1).mean(1) == pytest.approx([30] * 4, abs=3)


def test_short_rows_lose_the_share_on_average():
    masked = span_masked(["a b"] * 2000, 0.2)
    kept = sum(len(re.findall(r"\b[ab]\b", line)) for line in masked)
    assert 1 - kept / 4000 == pytest.approx(0.2, abs=0.02)
