from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import too_long
from fairseq_ext.core.ordering import CompactOrder, sorted_batch_bounds
from fairseq_ext.core.permutation import permute
from fairseq_ext.core.quotas import apportion
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.batching import batch_bounds

sides = st.integers(0, 600) | st.integers(0, 2**25)
keys = st.integers(0, 2**64 - 1)


@given(st.integers(1, 70_000), keys)
def test_permute_is_a_bijection(size, key):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key)), np.arange(size))


@pytest.mark.parametrize("size", [1025, 2**31 - 1, 2**31, 2**32 + 5, 2**45 + 1])
def test_permute_does_not_overflow(size):
    values = permute(np.arange(size - 1000, size), size, 3)
    assert len(set(values.tolist())) == 1000
    assert 0 <= values.min() < size / 10
    assert size * 0.9 < values.max() < size


def test_a_window_of_the_permutation_is_spread_evenly():
    values = permute(np.arange(100_000), 1_000_003, 5)
    counts = np.bincount(values * 100 // 1_000_003)
    assert ((counts - 1000) ** 2 / 1000).sum() < 150  # Chi-square, 99 degrees.
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02


@given(
    st.integers(0, 10**9),
    st.lists(
        st.tuples(st.integers(0, 50), st.integers(0, 10**9)), min_size=1, max_size=8
    ),
)
def test_apportion_fills_the_total_within_caps_and_rounding(total, members):
    weights, caps = [Fraction(w, 7) for w, _ in members], [cap for _, cap in members]
    quotas = apportion(total, weights, caps)
    room = sum(cap for w, cap in members if w)
    assert sum(quotas) == min(total, room)
    assert all(quota <= cap for quota, cap in zip(quotas, caps, strict=True))
    if any(weights):
        for quota, weight in zip(apportion(total, weights), weights, strict=True):
            assert abs(quota - total * weight / sum(weights)) < 1


@given(
    st.lists(st.tuples(sides, sides), max_size=60),
    st.none() | keys,
)
def test_compact_order_sorts_by_the_longer_side_and_keeps_every_row(pairs, key):
    source, target = np.array(pairs, np.int32).reshape(-1, 2).T
    order = CompactOrder(len(pairs), key)
    order.add(np.arange(len(pairs)), {"source": source, "target": target})
    indices, distinct, counts = order.finish()
    lengths = distinct.repeat(counts)
    assert sorted(indices) == list(range(len(pairs)))
    assert (
        lengths.tolist()
        == np.maximum(source, target)[indices].tolist()
        == sorted(lengths)
    )


@settings(max_examples=400)
@given(
    st.dictionaries(st.integers(0, 30), st.integers(1, 40), max_size=8),
    st.none() | st.integers(30, 400),
    st.none() | st.integers(1, 30),
    st.sampled_from([1, 3, 8]),
)
def test_batches_cut_by_runs_are_fairseqs(runs, max_tokens, max_rows, multiple):
    lengths, counts = np.array(sorted(runs.items()), np.int64).reshape(-1, 2).T
    limits = max_tokens, max_rows, multiple
    expected = batch_bounds(lengths.repeat(counts), *limits)
    assert sorted_batch_bounds(lengths, counts, *limits).tolist() == expected.tolist()


def test_ties_are_mixed_as_a_true_shuffle_would_mix_them():
    def batches(epoch):
        order = CompactOrder(100_000, key_of(epoch))
        order.add(np.arange(100_000), {"tokens": np.full(100_000, 9)})
        return order.finish().indices.reshape(-1, 100)

    first, second = batches(1), batches(2)
    # The rows of a corpus that is 30% of the indices: binomial in each batch.
    assert (first < 30_000).sum(axis=1).var() == pytest.approx(21, rel=0.35)
    batch_of = np.empty(100_000, int)
    batch_of[second] = np.arange(1000)[:, None]
    assert max(np.bincount(batch_of[rows]).max() for rows in first) <= 5


def test_compact_order_turns_round_at_each_length():
    source, target = np.array([4, 4, 2, 5, 5, 2]), np.array([4, 2, 4, 5, 2, 5])
    order = CompactOrder(6, key_of(1))
    order.add(np.arange(6), {"source": source, "target": target})
    assert (source - target)[order.finish()[0]].tolist() == [-2, 0, 2, 3, 0, -3]


@pytest.mark.parametrize(
    ("limit", "over"),
    [
        (None, None),
        (5, [False, True, True]),
        ((5, None), [False, True, False]),
        ((9, 5), [False, False, True]),
        ({"target": (5, 7)}, [False, False, True]),
    ],
)
def test_every_form_of_max_positions(limit, over):
    found = too_long(
        {"target": np.array([5, 2, 6]), "source": np.array([5, 6, 2])}, limit
    )
    assert over == (found if found is None else found.tolist())


@given(st.lists(st.lists(st.integers(0, 9), max_size=5), min_size=1, max_size=6))
def test_ragged_operations_match_lists(rows):
    ragged = Ragged.from_rows([np.array(row, np.uint16) for row in rows])
    ragged, rows = ragged.take(np.arange(len(rows))[::-1]), rows[::-1]

    def listed(result):
        return [result.row(at).tolist() for at in range(len(result))]

    width = max(map(len, rows))
    assert ragged.pad(77).tolist() == [row + [77] * (width - len(row)) for row in rows]
    assert ragged.pad(77, left=True).tolist() == [
        [77] * (width - len(r)) + r for r in rows
    ]
    assert listed(ragged.insert(0, 70_000)) == [[70_000, *row] for row in rows]
    assert listed(ragged.join(ragged)) == [row + row for row in rows]
    assert listed(ragged.keep(ragged.flat() > 4)) == [
        [t for t in r if t > 4] for r in rows
    ]
