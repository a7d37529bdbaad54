import logging
import multiprocessing
import os
import shutil
from collections import Counter

import psutil
import pytest
from fairseq.data.iterators import GroupedIterator
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.planning.stock_order import stock_habits
from support.corpora import assert_same, batches, iterator, origins, set_up, write_pairs

MIX = """
train:
  corpora:
    a: {binarized: a, map: [word_dropout: {p: 0.2}]}
    b: {binarized: b, ratio: 1.5}
    c: {binarized: c, ratio: 0.25}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--left-pad-source --left-pad-target",
        "--truncate-source --max-source-positions 8",
    ],
)
@pytest.mark.parametrize(
    "recipe", ["train: {binarized: a}", "valid: {binarized: b}", "train: {task: a}"]
)
def test_stock_order_gives_stocks_very_batches(folder, task_for, recipe, flags):
    ours = task_for(recipe, f"{flags} --batch-order stock")
    if "truncate" in flags and recipe.startswith("train"):
        # Stock overstates these lengths, so only the rows can be the same.
        expected = set_up(f"{folder / 'a'} --task translation {flags}")
        expected.load_dataset("train")
        rows = expected.dataset("train")
        assert_same(list(ours.load_dataset("train")), [rows[i] for i in range(120)])
        return
    stock = set_up(f"{folder / 'a'} --task translation {flags}")
    for options in (
        {"seed": 3},
        {"max_positions": (12, 11), "num_shards": 2, "shard_id": 1},
    ):
        stock.dataset_to_epoch_iter.clear()
        expected, found = (
            list(filter(None, batches(t, **options))) for t in (stock, ours)
        )
        assert len(found) - len(expected) in (
            (0, 1) if stock_habits().drops_odd_batch else (0,)
        )
        assert_same(found[: len(expected)], expected)


def test_batches_are_the_same_with_workers_and_new_each_epoch(task_for):
    alone, several = iterator(task_for(MIX)), iterator(task_for(MIX), num_workers=2)
    epochs = [list(alone.next_epoch_itr()) for _ in range(3)]
    for found in epochs:
        assert_same(list(several.next_epoch_itr()), found, ignore=())
        assert max(b["net_input"]["src_tokens"].numel() for b in found) <= 200
    assert_same(batches(task_for(MIX), epoch=3), epochs[2], ignore=())
    groups = [{frozenset(origins([batch])) for batch in found} for found in epochs]
    assert not groups[0] & groups[1]


@pytest.mark.slow
def test_padding_to_a_multiple_stays_within_the_budget(task_for):
    found = batches(task_for(MIX, "--required-seq-len-multiple 8"), max_tokens=100)
    assert {batch["target"].shape[1] for batch in found} == {8, 16}
    assert max(batch["target"].numel() for batch in found) <= 100


def test_workers_serve_many_epochs_and_nothing_grows(task_for):
    task, process, states = task_for(MIX), psutil.Process(), []
    for epoch in range(1, 31):
        assert len(origins(batches(task, epoch=epoch, num_workers=2))) == 230
        states.append(
            ({c.pid for c in multiprocessing.active_children()}, process.num_fds())
        )
    assert states[-1][0] <= states[1][0]
    assert states[-1][1] <= states[1][1]


def test_a_long_validation_row_is_skipped_and_counted_with_the_flag(task_for, caplog):
    task = task_for("valid: {binarized: b}")
    long = int((task.load_dataset("valid").sizes.max(axis=1) > 10).sum())
    with caplog.at_level(logging.INFO):
        found = batches(task, "valid", max_tokens=10, ignore_invalid_inputs=True)
    assert len(origins(found)) == 20 - long
    assert f"length limit: {long} rows" in caplog.text


def test_shares_hold_when_the_limit_removes_most_of_a_corpus(folder, task_for, caplog):
    write_pairs(folder / "long", 3000, 5, lengths=(4, 70))
    task = task_for("""
train:
  weight_by: tokens
  corpora:
    long: {binarized: long, weight: 70}
    c: {binarized: c, weight: {1: 30, 3: 70}}
""")
    whole = task.load_dataset("train").corpora["long"].sizes
    lost = whole[whole.max(axis=1) > 30, 1]
    assert lost.sum() / whole[:, 1].sum() > 0.9
    for epoch, share in (1, 0.7), (2, 0.7), (3, 0.5):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            found = batches(task, max_positions=(30, 30), epoch=epoch)
        tokens = [
            int(batch["target"][batch["corpus"] == 0].ne(1).sum()) for batch in found
        ]
        assert sum(tokens) / sum(b["ntokens"] for b in found) == pytest.approx(
            share, abs=0.005
        )
        report = f"length limit: {len(lost):,} rows, {lost.sum():,} tokens"
        assert (report in caplog.text) == (epoch != 2)  # Only when the mix changes.


def run_ranks(task, ranks, state, updates, freq, **options):
    """Step all ranks as fairseq's trainer does. Return the ids seen, and the state."""
    seen, lengths = [], set()
    for rank in range(ranks):
        itr = iterator(task, num_shards=ranks, shard_id=rank, **options)
        if state:
            itr.load_state_dict(state)
        skips = options.get("skip_remainder_batch", False)
        groups = GroupedIterator(itr.next_epoch_itr(), freq, skip_remainder_batch=skips)
        taken = [group for _, group in zip(range(updates), groups, strict=False)]
        seen += [
            i
            for group in taken
            for batch in group
            if batch
            for i in batch["id"].tolist()
        ]
        lengths.add(len(taken))
    assert len(lengths) == 1
    return seen, itr.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("freq", [1, 3])
def test_any_chain_of_resumes_sees_each_row_once(task_for, freq):
    task = task_for(MIX, f"--update-freq {freq}")

    @given(
        st.lists(
            st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=2, max_size=4
        ),
        st.booleans(),
        st.booleans(),
    )
    def check(legs, skips, groups):
        options = {
            "max_tokens": 60,
            "skip_remainder_batch": skips,
            "grouped_shuffling": groups,
        }
        planned, _ = run_ranks(task, legs[0][0], None, 999, freq, **options)
        assert skips or sorted(planned) == list(range(230))
        seen, state = [], None
        for ranks, updates in [*legs[:-1], (legs[-1][0], 999)]:
            if state is None or state["epoch"] == 1:
                ids, state = run_ranks(task, ranks, state, updates, freq, **options)
                seen += ids
        assert (sorted(seen), state["epoch"]) == (sorted(planned), 2)

    check()


def test_a_changed_update_freq_loses_nothing(task_for):
    first, state = run_ranks(task_for(MIX), 1, None, 5, 1)
    rest, _ = run_ranks(task_for(MIX, "--update-freq 4"), 1, state, 999, 4)
    assert sorted(first + rest) == list(range(230))


@pytest.mark.parametrize("ranks", [1, 4])
def test_48_rows_stopped_on_two_ranks(task_for, ranks):
    task = task_for("train: {binarized: a, slice: {stop: 48}}")
    first, state = run_ranks(task, 2, None, 4, 1, max_sentences=2)
    rest, _ = run_ranks(task, ranks, state, 999, 1, max_sentences=2)
    assert (len(first), sorted(first + rest)) == (16, list(range(48)))


def test_rows_of_a_window_that_are_passed_over_are_counted(task_for):
    node = "{synthetic: {length: 5}, epoch_size: 40, ratio: 0.25}"
    itr = iterator(task_for(f"train: {node}"))
    drops = itr.planner.figures(itr.plan, [])["train"]["drops"]
    assert drops == {"rest of the window": {"rows": 30, "tokens": 150}}


def test_the_skipped_remainder_is_counted(task_for):
    task = task_for(MIX)
    itr = iterator(task, num_shards=2, skip_remainder_batch=True)
    position = itr.start()
    figures = itr.planner.figures(itr.plan, position.queue()[position.used :])
    seen, _ = run_ranks(task, 2, None, 999, 1, skip_remainder_batch=True)
    skipped = sum(
        f["drops"].get("--skip-remainder-batch", {"rows": 0})["rows"]
        for f in figures.values()
    )
    assert sum(f["rows"] for f in figures.values()) == len(seen) == 230 - skipped < 230


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options", "change"),
    [
        (MIX.replace("1.5", "2"), {}, "`ratio` of b: 1.5 in the checkpoint, 2 now"),
        (MIX.replace("0.2}", "0.3}"), {}, "`map` of a"),
        (MIX, {"max_tokens": 100}, "--max-tokens: 200 in the checkpoint, 100 now"),
        (MIX, {"seed": 2}, "--seed: 1 in the checkpoint, 2 now"),
        (MIX.replace("binarized: b", "binarized: other"), {}, "the data of b"),
    ],
    ids=["ratio", "map", "max-tokens", "seed", "data"],
)
def test_a_change_is_refused_mid_epoch_and_logged_at_its_end(
    folder, task_for, caplog, recipe, options, change
):
    write_pairs(folder / "other", 40, 9)
    middle, end = (
        run_ranks(task_for(MIX), 1, None, updates, 1)[1] for updates in (2, 999)
    )
    with pytest.raises(
        ValueError, match=f"(?s)middle of epoch 1.*{change}.*--restart-epoch"
    ):
        iterator(task_for(recipe), **options).load_state_dict(middle)
    seen, _ = run_ranks(
        task_for(recipe, "--restart-epoch"), 1, middle, 999, 1, **options
    )
    assert sorted(seen) == list(range(len(seen))) and len(seen) >= 230
    caplog.clear()
    itr = iterator(task_for(recipe), **options)
    itr.load_state_dict(end)
    assert (itr.next_epoch_idx, change in caplog.text) == (2, True)


def test_moving_the_data_is_no_change(folder, task_for):
    first, state = run_ranks(task_for(MIX), 1, None, 2, 1)
    shutil.move(folder / "b", folder / "moved")
    rest, _ = run_ranks(
        task_for(MIX.replace("binarized: b", "binarized: moved")), 1, state, 999, 1
    )
    assert sorted(first + rest) == list(range(230))


@pytest.mark.parametrize("updates", [2, 999], ids=["mid-epoch", "at its end"])
def test_a_stream_that_replays_differently_is_refused(
    folder, task_for, monkeypatch, updates
):
    (folder / "live.py").write_text(
        "import itertools, os\n"
        "def rows(task, split):\n"
        "    for n in itertools.count(int(os.environ['FIRST_ROW'])):\n"
        "        yield {'source': f'w{n % 50}', 'target': 'w1 w2 w3'}\n"
    )
    recipe = MIX + "    live: {python: 'live:rows', epoch_size: 30}"
    monkeypatch.setitem(os.environ, "FIRST_ROW", "0")
    _, state = run_ranks(task_for(recipe), 1, None, updates, 1, epoch=3)
    iterator(task_for(recipe), epoch=state["epoch"]).load_state_dict(state)
    monkeypatch.setitem(os.environ, "FIRST_ROW", "1")
    with pytest.raises(
        ValueError, match="stream of corpus 'live' gives other rows for epoch 3"
    ):
        iterator(task_for(recipe), epoch=state["epoch"]).load_state_dict(state)


def test_curriculum_ends(task_for):
    itr = iterator(task_for(MIX))
    widths = [
        [
            max(b["target"].shape[1], b["net_input"]["src_tokens"].shape[1])
            for b in itr.next_epoch_itr(shuffle=s)
        ]
        for s in (False, True)
    ]
    assert [found == sorted(found) for found in widths] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag",
    [
        "--load-alignments",
        "--num-batch-buckets 2",
        "--upsample-primary 2",
        "--dataset-impl raw",
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(task_for, flag):
    with pytest.raises(ValueError, match=f"{flag.split()[0]}.* cannot be honoured"):
        task_for(MIX, flag).load_dataset("train")


def test_fixing_batches_to_gpus_is_refused(task_for):
    with pytest.raises(ValueError, match="--fix-batches-to-gpus"):
        iterator(task_for(MIX)).next_epoch_itr(fix_batches_to_gpus=True)


@pytest.mark.slow
def test_without_a_recipe_stock_flags_still_work(folder):
    for name in os.listdir(folder / "b"):
        if name.startswith("train"):
            shutil.copy(
                folder / "b" / name, folder / "a" / name.replace("train", "train1")
            )
    flags = f"{folder / 'a'} --task ext_translation --upsample-primary 2"
    for more in ("", "--num-batch-buckets 2"):
        seen = Counter(seed for seed, _ in origins(batches(set_up(f"{flags} {more}"))))
        assert seen == {0: 240, 1: 40}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 5])
def test_a_seed_that_follows_the_epoch_is_no_change(task_for, caplog, seed):
    task = task_for(MIX, "--update-ordered-indices-seed")
    _, state = run_ranks(task, 1, None, 999, 1, seed=2)  # The trainer adds the epoch.
    iterator(task, epoch=2, seed=seed + 2).load_state_dict(state)
    assert ("the data has changed" in caplog.text) == (seed != 1)
