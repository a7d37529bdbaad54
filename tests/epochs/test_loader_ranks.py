"""``BatchLoader`` on several ranks, and across a resume."""

import io
import itertools
import pickle
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.distributed.fake_pg import FakeStore

import fairseq_ext as fx
from support.corpora import origins, write_recipe

RANKS = (1, 2, 3, 8)


def rows(first, count):
    return [torch.full((2 + n % 5,), n) for n in range(first, first + count)]


def numbers(samples):
    return [int(sample[0]) for sample in samples]


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def on_ranks(data, ranks, state=None, steps=None, **options):
    """Run one iteration, or its first steps. Return the steps, and the state then."""
    each, states = [], []
    for rank in range(ranks):
        loader = fx.BatchLoader(data, rank=rank, world_size=ranks, **options)
        if state is not None:
            loader.load_state_dict(state)
        each.append(list(itertools.islice(loader, steps)))
        states.append(stored(loader.state_dict()))
    assert len({repr(own) for own in states}) == 1
    assert all(len(batch) for own in each for batch in own)
    return list(zip(*each, strict=True)), states[0]


def flat(steps):
    return [row for step in steps for batch in step for row in batch]


@pytest.mark.parametrize("before", RANKS)
def test_each_row_comes_as_often_as_the_recipe_says(folder, before):
    corpora = (
        "a: {binarized: a, ratio: 2}, b: {binarized: b}, c: {binarized: c, ratio: 0.5}"
    )
    recipe = write_recipe(folder, f"train: {{corpora: {{{corpora}}}}}")
    mix = fx.open_recipe(recipe, data=folder / "a", source_lang="de", target_lang="en")
    options = {"max_tokens": 120, "seed": 1}
    first, state = on_ranks(mix, before, steps=2, **options)
    for after in RANKS:
        rest, at_end = on_ranks(mix, after, state, **options)
        second, _ = on_ranks(mix, before, at_end, **options)
        batches = [batch for step in first + rest + second for batch in step]
        assert max(batch["target"].numel() for batch in batches) <= 120
        assert Counter(origins(batches)) == {
            (seed, row): uses
            for seed, (size, uses) in enumerate([(120, 4), (40, 2), (200, 1)])
            for row in range(size)
        }


def datasets(kind):
    members = [rows(0, 150), rows(150, 90)]
    if kind == "stream":
        return fx.StreamDataset(lambda: itertools.chain(*members))
    if kind == "steered":
        return fx.MixedDataset(members, [{0: 1, 3: 4}, 2], schedule_by="updates")
    return fx.ConcatDataset(members, one_corpus_batches=kind == "one corpus")


sizes = st.sampled_from([{"batch_size": 9}, {"max_tokens": 48}])
seeds = st.sampled_from([None, 4])


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.sampled_from(["mix", "one corpus", "stream"]),
    sizes,
    seeds,
    st.lists(st.tuples(st.sampled_from(RANKS[:3]), st.integers(0, 3)), max_size=2),
    st.sampled_from(RANKS),
)
def test_any_chain_of_resumes_gives_each_row_once(kind, size, seed, legs, last):
    seen, state = [], None
    for ranks, steps in [*legs, (last, None)]:
        found, state = on_ranks(
            datasets(kind), ranks, state, steps, seed=seed, collate_fn=numbers, **size
        )
        seen += flat(found)
    assert sorted(seen) == list(range(240))
    assert (state["epoch"], state["rows"]) == (2, 0)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.sampled_from(["mix", "one corpus", "stream", "steered"]),
    sizes,
    seeds,
    st.sampled_from(RANKS[:3]),
    st.integers(0, 6),
)
def test_a_resume_on_the_same_ranks_gives_the_same_batches(
    kind, size, seed, ranks, stop
):
    options = {"seed": seed, "collate_fn": numbers, "update_freq": 2, **size}
    whole, at_end = on_ranks(datasets(kind), ranks, **options)
    first, state = on_ranks(datasets(kind), ranks, steps=stop, **options)
    rest, _ = on_ranks(datasets(kind), ranks, state, **options)
    assert first + rest == whole
    unbroken = fx.BatchLoader(datasets(kind), world_size=ranks, **options)
    if kind != "stream":
        assert len(unbroken) == len(whole)
    list(unbroken)
    second, _ = on_ranks(datasets(kind), ranks, at_end, **options)
    assert [step[0] for step in second] == list(unbroken)


def test_ranks_share_a_corpus_in_each_step():
    options = {"batch_size": 9, "seed": 1, "collate_fn": numbers}
    first, state = on_ranks(datasets("one corpus"), 2, steps=3, **options)
    for step in first + on_ranks(datasets("one corpus"), 3, state, **options)[0]:
        assert len({row < 150 for batch in step for row in batch}) == 1


@pytest.mark.parametrize("size", [{"batch_size": 1}, {"max_tokens": 16}])
@pytest.mark.parametrize("after", RANKS)
def test_a_schedule_by_updates_holds_across_a_resume(after, size):
    weights = [{0: 1, 3: 0}, {0: 0, 3: 1}]
    mix = fx.MixedDataset([rows(0, 150), rows(150, 90)], weights, schedule_by="updates")
    options = {"seed": 1, "collate_fn": numbers, **size}
    first, state = on_ranks(mix, 2, steps=4, update_freq=2, **options)
    rest, _ = on_ranks(mix, after, state, update_freq=3, **options)
    early, late = flat(first + rest[:3]), Counter(flat(rest[3:]))
    assert max(early) < 150 <= min(late)
    counts = [late[row] for row in range(150, 240)]
    assert max(counts) - min(counts) <= 1


def scheduled(weight=1):
    weights = [{0: weight, 20: 0}, {0: 0, 20: 1}]
    return fx.MixedDataset(
        [rows(0, 150), rows(150, 90)], weights, schedule_by="updates"
    )


@pytest.mark.parametrize("steps", [0, 7, 20, None])
@pytest.mark.parametrize("size", [{"batch_size": 4}, {"max_tokens": 48}])
def test_a_schedule_goes_on_with_batches_of_another_size(size, steps):
    options = {"seed": 1, "collate_fn": numbers}
    first, state = on_ranks(scheduled(), 1, steps=steps, batch_size=6, **options)
    rest, _ = on_ranks(scheduled(), 1, state, **size, **options)
    early, late = flat((first + rest)[:20]), flat((first + rest)[20:])
    assert max(early) < 150 <= min(late)
    uses = Counter(early + late)
    for corpus in range(150), range(150, 240):
        assert max(uses[n] for n in corpus) - min(uses[n] for n in corpus) <= 1
    assert len(flat(first + rest)) == pytest.approx(
        240 if steps is not None else 480, abs=30
    )


def test_restart_epoch_accepts_any_change_and_keeps_the_schedule():
    options = {"batch_size": 6, "collate_fn": numbers}
    _, state = on_ranks(scheduled(), 1, steps=25, seed=1, **options)
    loader = fx.BatchLoader(scheduled(weight=2), seed=2, **options)
    with pytest.raises(ValueError, match="pass restart_epoch=True"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, restart_epoch=True)
    assert loader.epoch == 1 and min(flat([list(loader)])) >= 150


@pytest.mark.parametrize("kind", ["mix", "stream"])
def test_restart_epoch_begins_the_epoch_again_only_after_a_change(kind):
    options = {"seed": 1, "collate_fn": numbers}
    _, state = on_ranks(datasets(kind), 1, batch_size=9, **options)
    _, state = on_ranks(datasets(kind), 1, state, 2, batch_size=9, **options)
    for size, left in (9, 222), (8, 240):
        loader = fx.BatchLoader(datasets(kind), batch_size=size, **options)
        loader.load_state_dict(state, restart_epoch=True)
        assert (loader.epoch, loader.state_dict()["rows"]) == (2, 240 - left)
        assert len(set(flat([list(loader)]))) == left


def test_in_a_process_group_a_loader_must_be_told_its_rank():
    early = fx.BatchLoader(range(8), batch_size=2)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        for known in {}, {"rank": 0}, {"world_size": 2}:
            with pytest.raises(ValueError, match="2 processes.* rank=.* world_size="):
                fx.BatchLoader(range(8), batch_size=2, **known)
        with pytest.raises(ValueError, match="2 processes"):
            iter(early)
        assert len(fx.BatchLoader(range(8), batch_size=2, world_size=1)) == 4
        assert len(fx.BatchLoader(range(8), batch_size=2, rank=0, world_size=2)) == 2
    finally:
        dist.destroy_process_group()


def test_a_steered_mix_goes_on_after_an_unfinished_iteration():
    mix = fx.MixedDataset(
        [rows(0, 99), rows(99, 9)], [1, {0: 0, 4: 1}], schedule_by="updates"
    )
    loader = fx.BatchLoader(mix, batch_size=5, seed=1, collate_fn=numbers)
    batches = [batch for _ in range(3) for batch in itertools.islice(loader, 2)]
    early = [row for batch in batches[:4] for row in batch]
    assert max(early) < 99 <= max(batches[4] + batches[5])
    assert len(set(early)) == len(early)


@pytest.mark.parametrize("data", [range(23), fx.StreamDataset(lambda: range(23))])
def test_drop_last_leaves_out_a_step_that_is_not_full(data):
    steps, _ = on_ranks(data, 2, batch_size=4, drop_last=True)
    assert torch.cat([torch.cat(step) for step in steps]).tolist() == list(range(16))
    with pytest.raises(ValueError, match="2 ranks need .* drop_last=True"):
        on_ranks(data, 2, batch_size=1)


def test_set_epoch_keeps_a_loaded_position_within_that_epoch():
    loader = fx.BatchLoader(range(10), batch_size=4, seed=1)
    list(loader)
    iterator = iter(loader)
    next(iterator)
    state, rest = loader.state_dict(), [batch.tolist() for batch in iterator]
    resumed = fx.BatchLoader(range(10), batch_size=4, seed=1, num_workers=1)
    resumed.load_state_dict(state)
    assert (resumed.epoch, resumed.state_dict()) == (2, state)
    resumed.set_epoch(2)
    iterator = iter(resumed)
    assert iterator.progress() == (4, 10)
    assert [batch.tolist() for batch in iterator] == rest
    resumed.load_state_dict(state)
    resumed.set_epoch(3)
    assert [b.tolist() for b in resumed] == [b.tolist() for b in loader]


@pytest.mark.parametrize("kind", ["mix", "steered"])
def test_a_loader_that_has_run_can_be_pickled(kind):
    loader = fx.BatchLoader(datasets(kind), max_tokens=48, seed=1, collate_fn=numbers)
    next(iter(loader))
    assert list(pickle.loads(pickle.dumps(loader))) == list(loader)


def weighted(weights=(1, 1), second=90, seed=1):
    return fx.MixedDataset(
        {"a": rows(0, 150), "b": rows(150, second)}, weights, seed=seed
    )


@pytest.mark.parametrize("steps", [2, None], ids=["mid-epoch", "at its end"])
@pytest.mark.parametrize(
    ("data", "options", "change"),
    [
        ({}, {"batch_size": 8}, "batch_size: 9 in the state, 8 now"),
        ({}, {"seed": None}, "seed: 1 in the state, None now"),
        ({"weights": (1, 2)}, {}, "the weight of b: 1 in the state, 2 now"),
        ({"second": 91}, {}, "the data of b: 90 rows .* 91 rows"),
        ({"seed": 2}, {}, "corpus 'a' .* the seed has changed"),
    ],
)
def test_a_state_from_other_data_or_settings_says_what_changed(
    steps, data, options, change
):
    usual = {"batch_size": 9, "seed": 1, "collate_fn": numbers}
    _, state = on_ranks(weighted(), 1, steps=steps, **usual)
    loader = fx.BatchLoader(weighted(**data), **{**usual, **options})
    with pytest.raises(ValueError, match=f"(?s)state cannot be loaded.*{change}"):
        loader.load_state_dict(state)
    assert loader.epoch == 1 and len(flat([list(loader)])) >= 240


def test_a_stream_that_replays_other_rows_is_refused():
    _, state = on_ranks(fx.StreamDataset(lambda: range(9)), 1, steps=1, batch_size=2)
    with pytest.raises(ValueError, match="stream gives other rows"):
        on_ranks(fx.StreamDataset(lambda: range(1, 9)), 1, state, batch_size=2)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (range(5), {"rank": 2, "world_size": 2}, "rank must be below world_size 2"),
        (range(5), {"shuffle_buffer": 3}, "without a seed nothing is shuffled"),
        (range(5), {"update_freq": 0}, "update_freq must be 1 or more"),
        (datasets("steered"), {"drop_last": True}, "drop_last cannot go with"),
        (fx.MixedDataset([rows(0, 5)], adapt={"toward": "valid"}), {}, "adapt"),
    ],
)
def test_what_a_loader_cannot_do_is_refused_at_once(data, options, message):
    with pytest.raises(ValueError, match=message):
        fx.BatchLoader(data, batch_size=2, **options)
