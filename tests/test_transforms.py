import pytest
import torch
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext import MappedDataset, transforms

SCHEMES = {
    "words": [["a"], ["b"], ["c"], ["<unk>"]],
    "sentencepiece": [["▁a"], ["▁b", "x"], ["▁c", "y", "z"], ["▁", "<unk>"]],
    "bpe": [["a"], ["b@@", "x"], ["c@@", "y@@", "z"], ["<unk>"]],
}


def corpus(scheme, rows):
    dictionary = Dictionary()
    lines = [
        " ".join(["<BT>", *(p for w in row for p in SCHEMES[scheme][w])])
        for row in rows
    ]
    dictionary.encode_line(
        " ".join(["<mask>", *(p for w in SCHEMES[scheme] for p in w)])
    )
    return dictionary, [dictionary.encode_line(line).long() for line in lines]


def words_of(scheme, dictionary, row):
    """Read a row back as whole words, failing on any piece of one."""
    first, *pieces, last = (dictionary[i] for i in row)
    assert (first, last) == ("<BT>", "</s>")
    found = []
    while pieces:
        [number] = [n for n, word in enumerate(SCHEMES[scheme]) if word[0] == pieces[0]]
        word = SCHEMES[scheme][number]
        assert pieces[: len(word)] == word
        found.append(number)
        pieces = pieces[len(word) :]
    return found


cases = given(
    st.sampled_from(sorted(SCHEMES)),
    st.lists(st.lists(st.integers(0, 3), max_size=12), min_size=1, max_size=5),
    st.sampled_from([0, 0.4, 1]),
)


@cases
def test_dropout_removes_whole_words_and_reports_true_lengths(scheme, rows, p):
    dictionary, tokens = corpus(scheme, rows)
    noisy = MappedDataset(
        tokens, transforms.WordDropout(p, transforms.Words(dictionary))
    )
    batch = noisy.__getitems__(range(len(rows)))
    assert noisy.sizes.tolist() == [len(row) for row in batch]
    for at, before in enumerate(rows):
        assert torch.equal(batch[at], noisy[at])
        after, rest = words_of(scheme, dictionary, batch[at]), iter(before)
        assert all(word in rest for word in after)
        assert after == {0: before, 1: []}.get(p, after)


@cases
def test_mask_covers_whole_words(scheme, rows, p):
    dictionary, tokens = corpus(scheme, rows)
    mask = dictionary.index("<mask>")
    noisy = MappedDataset(
        tokens, transforms.WordMask(p, transforms.Words(dictionary), mask)
    )
    for before, after in zip(tokens, noisy, strict=True):
        assert torch.equal(after[after != mask], before[after != mask])
        assert p < 1 or not words_of(scheme, dictionary, after[after != mask])
        words_of(scheme, dictionary, after[after != mask])


@cases
def test_shuffle_keeps_words_whole_and_tags_in_place(scheme, rows, _):
    dictionary, tokens = corpus(scheme, rows)
    noisy = MappedDataset(
        tokens, transforms.WordShuffle(3, transforms.Words(dictionary))
    )
    for at, after in enumerate(noisy.__getitems__(range(len(rows)))):
        assert torch.equal(after, noisy[at])
        assert sorted(words_of(scheme, dictionary, after)) == sorted(rows[at])


def test_shuffle_reaches_its_distance_and_no_further():
    dictionary = Dictionary()
    row = dictionary.encode_line(" ".join(f"w{n}" for n in range(200))).long()
    noisy = MappedDataset(
        [row] * 20, transforms.WordShuffle(3, transforms.Words(dictionary))
    )
    assert max(int((after - row).abs().max()) for after in noisy) == 3


def test_dropout_has_its_rate_and_is_new_each_epoch():
    dictionary, tokens = corpus("words", [[0] * 50] * 400)
    noisy = MappedDataset(
        tokens, transforms.WordDropout(0.1, transforms.Words(dictionary))
    )
    first = noisy.sizes - 2
    noisy.set_epoch(2)
    assert (first.mean(), first.var()) == pytest.approx((45, 4.5), abs=0.6)
    assert (noisy.sizes - 2 != first).mean() > 0.7


@pytest.mark.parametrize(
    ("transform", "source", "target"),
    [
        (transforms.Prepend([8, 9]), [8, 9, 4, 5, 6, 2], [7, 2]),
        (transforms.Append([8, 9], field="target"), [4, 5, 6, 2], [7, 8, 9, 2]),
        (transforms.Append(9, eos=None), [4, 5, 6, 2, 9], [7, 2]),
        (transforms.Truncate(3), [4, 5, 2], [7, 2]),
        (transforms.Swap(), [7, 2], [4, 5, 6, 2]),
    ],
)
def test_edits(transform, source, target):
    stored = {"source": torch.tensor([4, 5, 6, 2]), "target": torch.tensor([7, 2])}
    mapped = MappedDataset([stored], transform)
    assert {k: v.tolist() for k, v in mapped[0].items()} == {
        "source": source,
        "target": target,
    }
    assert mapped.size(0) == (len(source), len(target))
    assert stored["source"].tolist() == [4, 5, 6, 2]


def test_truncate_can_keep_a_rows_end():
    rows = [
        torch.tensor([5, 6, 7, 8, 2]),
        torch.tensor([9, 2]),
        torch.tensor([4, 5, 6, 7]),
    ]
    kept = MappedDataset(rows, transforms.Truncate(3, keep="end"))
    assert [row.tolist() for row in kept] == [[7, 8, 2], [9, 2], [5, 6, 7]]
    assert kept.sizes.tolist() == [3, 2, 3]
    with pytest.raises(ValueError, match="'start' or 'end'"):
        transforms.Truncate(3, keep="last")
