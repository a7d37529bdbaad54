import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from fairseq.tasks import FairseqTask
from hypothesis import assume, given
from hypothesis import strategies as st

from fairseq_ext import ConcatDataset, FilteredDataset, MixedDataset, ShuffledDataset
from support.corpora import pair_dataset


def corpus(name, rows):
    return [(name, row) for row in range(rows)]


def shares(mix, epoch=1):
    mix.set_epoch(epoch)
    return Counter(name for name, _ in mix)


weights = st.integers(1, 9) | st.fixed_dictionaries(
    {1: st.integers(1, 9), 3: st.integers(1, 9)}
)
trees = st.recursive(
    st.integers(1, 30),
    lambda trees: (
        st.tuples(
            st.just("ratios"),
            st.lists(
                st.tuples(trees, st.sampled_from([0.29, 0.5, 1, 2, 3.5])),
                min_size=1,
                max_size=3,
            ),
        )
        | st.tuples(
            st.just("weights"),
            st.lists(st.tuples(trees, weights), min_size=1, max_size=3),
        )
    ),
    max_leaves=6,
)
WRAPPERS = [
    lambda mix: mix,
    lambda mix: mix.map(lambda sample: sample),
    lambda mix: ShuffledDataset(mix).collate(),
    lambda mix: FilteredDataset(mix, lambda sample: True),
]


def build(tree, wrap, sizes, path="mix"):
    if isinstance(tree, int):
        sizes[path] = tree
        return corpus(path, tree)
    kind, members = tree
    built = {
        f"m{n}": build(t, wrap, sizes, f"{path}/m{n}")
        for n, (t, _) in enumerate(members)
    }
    assume(all(map(len, built.values())))
    cls = ConcatDataset if kind == "ratios" else MixedDataset
    return wrap(cls(built, [share for _, share in members]))


def size_of(tree):
    if isinstance(tree, int):
        return tree
    return sum(
        parts_of(tree, 1) if tree[0] == "ratios" else (size_of(t) for t, _ in tree[1])
    )


def parts_of(tree, epoch):
    if tree[0] == "ratios":
        return [math.floor(Fraction(str(ratio)) * size_of(t)) for t, ratio in tree[1]]
    return [w if isinstance(w, int) else w[3 if epoch >= 3 else 1] for _, w in tree[1]]


def check_quotas(tree, counts, epoch, path="mix"):
    """At every level, each member gets its part of the rows, to within rounding."""
    if isinstance(tree, int):
        return counts[path]
    got = [
        check_quotas(t, counts, epoch, f"{path}/m{n}")
        for n, (t, _) in enumerate(tree[1])
    ]
    parts = parts_of(tree, epoch)
    for rows, part in zip(got, parts, strict=True):
        assert abs(rows - Fraction(sum(got) * part, sum(parts) or 1)) < 1
    return sum(got)


@given(trees.filter(lambda tree: not isinstance(tree, int)), st.sampled_from(WRAPPERS))
def test_every_corpus_of_a_nested_mix_is_exact_and_fair(tree, wrap):
    sizes = {}
    mix = build(tree, wrap, sizes)
    uses, epochs = Counter(), []
    for epoch in range(1, 7):
        mix.set_epoch(epoch)
        epochs.append(list(mix))
        now = Counter(epochs[-1])
        uses.update(now)
        assert check_quotas(
            tree, Counter(name for name, _ in epochs[-1]), epoch
        ) == size_of(tree)
        for name, rows in sizes.items():
            for counter in (now, uses):
                counts = [counter[name, row] for row in range(rows)]
                assert max(counts) - min(counts) <= 1
    restarted = build(tree, wrap, {})
    for epoch in (6, 2, 5):
        restarted.set_epoch(epoch)
        assert list(restarted) == epochs[epoch - 1]


def test_a_large_corpus_is_gone_through_before_any_row_repeats():
    mix, seen = MixedDataset([range(5000)], epoch_size=1250), []
    for epoch in range(1, 5):
        mix.set_epoch(epoch)
        seen += mix.__getitems__(np.arange(1250))
    assert sorted(seen) == list(range(5000))


def test_temperature():
    mix = MixedDataset(
        {"de": corpus("de", 3200), "fr": corpus("fr", 100)}, temperature=5
    )
    assert shares(mix) == {"de": 2200, "fr": 1100}


def test_a_schedule_steps_and_the_epoch_keeps_its_size():
    mix = MixedDataset([corpus("a", 60), corpus("b", 20)], [1, {1: 3, 5: 0}])
    assert [shares(mix, epoch) for epoch in (4, 5)] == [{"a": 20, "b": 60}, {"a": 80}]


def test_max_passes_hands_the_rest_to_the_others():
    members = [corpus("a", 100), corpus("b", 300), corpus("c", 10)]
    mix = MixedDataset(members, [1, 3, 4], max_passes=1.5, epoch_size=215)
    assert shares(mix) == {"a": 50, "b": 150, "c": 15}


def test_shares_hold_after_a_filter_around_the_mix():
    mix = MixedDataset([corpus("a", 100), corpus("b", 100)], [7, 3], epoch_size=100)
    kept = mix.filter(lambda sample: sample[0] == "b" or sample[1] < 8)
    assert shares(kept) == {"a": 70, "b": 30}
    assert [(drop.rows) for drop in kept.drops(1)] == [92]


def test_token_shares_hold_after_a_map_around_the_mix():
    members = [[torch.full((n,), n)] * 500 for n in (2, 40)]
    mix = MixedDataset(members, [1, 1], weight_by="tokens")
    cut = mix.map(lambda row: row[:8], lengths=lambda lengths: np.minimum(lengths, 8))
    assert Counter(torch.cat(list(cut)).tolist()) == {2: 1600, 40: 1600}


@pytest.mark.slow
def test_token_shares_follow_the_rows_drawn_and_replay():
    rng = np.random.default_rng(0)
    members = [
        [torch.full((int(n),), c) for n in rng.geometric(p, 3000)]
        for c, p in enumerate((0.2, 0.01))
    ]

    def make():
        return MixedDataset(members, [7, 3], weight_by="tokens", epoch_size=6000)

    mix = make()
    for epoch in range(1, 9):
        mix.set_epoch(epoch)
        assert torch.cat(list(mix)).float().mean() == pytest.approx(0.3, abs=0.005)
    restarted = make()
    restarted.set_epoch(8)
    assert torch.equal(torch.cat(list(restarted)), torch.cat(list(mix)))


@pytest.mark.parametrize("wrap", [lambda mix: mix, lambda mix: mix.map(dict)])
def test_shares_hold_after_the_length_limit_of_a_users_own_task(wrap):
    members = {"long": pair_dataset(900, 0, (4, 60)), "short": pair_dataset(600, 1)}
    mix = wrap(MixedDataset(members, [70, 30], weight_by="tokens"))
    for epoch in (1, 2):
        iterator = FairseqTask(None).get_batch_iterator(
            mix,
            max_tokens=400,
            max_positions=(20, 20),
            ignore_invalid_inputs=True,
            epoch=epoch,
        )
        tokens = torch.zeros(2)
        for batch in iterator.next_epoch_itr():
            assert batch["target"].shape[1] <= 20
            tokens.index_add_(0, batch["corpus"], batch["target"].ne(1).sum(1).float())
        assert tokens[0] / tokens.sum() == pytest.approx(0.7, abs=0.005)


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ({"a": [1], "news": []}, {"weights": [1, 1]}, "'news' is empty"),
        ({"a": [1], "news": []}, {"temperature": 2}, "'news' is empty"),
        ({"a": [1], "news": []}, {"weights": [1, {1: 0, 9: 1}]}, "'news' is empty"),
        ({"news": [1]}, {"weights": [{1: 1, 4: 0}]}, "'news' are all 0 in epoch 4"),
        (
            {"news": [1, 2]},
            {"max_passes": 2, "epoch_size": 5},
            r"only 4 rows \('news' 4\)",
        ),
        ({"news": [1]}, {"weights": [{2: 1}]}, "'news' must give a value for epoch 1"),
        ({"news": [1]}, {"weights": [-1]}, "'news' must be 0 or more"),
        ({"news": [1]}, {"weights": {"nws": 1}}, "a weight for 'nws'"),
        ({"news": [1]}, {"weights": [1], "temperature": 2}, "Remove one"),
        ({"news": [1]}, {"temperature": 0}, "more than 0"),
        ({"news": [1]}, {"weight_by": "words"}, "'rows' or 'tokens'"),
        ({}, {}, "at least one"),
    ],
)
def test_an_impossible_mix_is_refused_at_once(members, options, message):
    with pytest.raises(ValueError, match=message):
        MixedDataset(members, **options)
