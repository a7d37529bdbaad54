"""Schedules by update and `adapt`, in the iterator alone."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fairseq_ext as fx
from fairseq_ext.epochs.steering import probes
from support.corpora import iterator, origins, set_up, write_pairs
from support.trainer_loop import Run

SIZES = {"a": 120, "b": 40, "c": 200}
STEPS = """
train:
  schedule_by: updates
  corpora:
    a: {binarized: a, weight: {0: 1, 7: 0, 30: 1}}
    b: {binarized: b, weight: {0: 0, 7: 3, 11: 1}}
    c: {binarized: c, weight: {0: 0, 11: 3}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    for seed, (name, rows) in enumerate(SIZES.items()):
        write_pairs(folder / name, rows, seed)
    return folder


def assert_fair(uses):
    for seed, size in enumerate(SIZES.values()):
        counts = [uses[seed, row] for row in range(size)]
        assert max(counts) - min(counts) <= 1


def allowed_at(update):
    return (
        {0}
        if update < 7
        else {1}
        if update < 11
        else {1, 2}
        if update < 30
        else {0, 1, 2}
    )


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "freq"), [(1, 1), (1, 3), (2, 2)])
def test_a_step_comes_at_exactly_its_update(task_for, ranks, freq):
    run, late = Run(task_for, STEPS, ranks, freq), Counter()
    for step in range(70):
        before = run.updates
        batches = run.update(overflows=step in (3, 6, 7, 12))
        assert all(0 < b["target"].numel() <= 100 for b in batches)
        seeds = [seed for seed, _ in origins(batches)]
        assert set(seeds) <= allowed_at(before)
        assert seeds == [n for b in batches for n in b["corpus"].tolist()]
        late.update(seeds if 11 <= before < 30 else ())
    assert abs(late[2] - 3 * late[1]) <= 4
    assert run.iterators[0].epoch > 1


def test_a_temperature_follows_a_schedule(task_for):
    recipe = """
    train:
      schedule_by: updates
      temperature: {0: 1, 20: 1000}
      corpora: {b: {binarized: b}, c: {binarized: c}}
    """
    run = Run(task_for, recipe.replace("{0: 1, 20: 1000}", "{0: 1, 20: 1000, 40: 1}"))
    first, second = (
        Counter(seed for _ in range(20) for seed, _ in origins(run.update()))
        for _ in "12"
    )
    assert abs(first[1] - first.total() / 6) < 1
    assert abs(second[1] - second.total() / 2) <= 1.5


def test_token_shares_hold_within_a_stage(task_for, folder):
    write_pairs(folder / "long", 100, 3, lengths=(20, 45))
    recipe = """
    train:
      schedule_by: updates
      weight_by: tokens
      corpora:
        a: {binarized: a, weight: {0: 3, 200: 1}}
        long: {binarized: long, weight: 1}
    """
    run, tokens = Run(task_for, recipe), np.zeros(2)
    for batch in (b for _ in range(200) for b in run.update()):
        np.add.at(
            tokens, batch["corpus"].numpy(), (batch["target"] != 1).sum(1).numpy()
        )
    assert tokens[0] / tokens.sum() == pytest.approx(0.75, abs=0.005)


def test_a_share_of_less_than_a_row_a_round_is_still_served(task_for, monkeypatch):
    monkeypatch.setattr(
        probes, "agreements", lambda _, __, each, ___: [0.0 for _ in each]
    )
    recipe = """
    train:
      adapt: {toward: valid, every: 1}
      epoch_size: 400
      corpora: {a: {binarized: a, weight: 99}, b: {binarized: b, weight: 1}}
    """
    run = Run(task_for, recipe)
    seeds = Counter(seed for _ in range(100) for seed, _ in origins(run.update()))
    assert abs(seeds[1] - seeds.total() / 100) < 1 < seeds[1]


RECIPES = [
    STEPS,
    """
train:
  adapt: {toward: valid, every: 4}
  max_passes: 2
  temperature: 5
  corpora: {a: {binarized: a}, b: {binarized: b}, c: {binarized: c}}
""",
    """
train:
  schedule_by: updates
  epoch_size: 150
  corpora:
    inner:
      weight: {0: 1, 9: 20}
      weight_by: tokens
      adapt: {toward: valid, every: 5, rate: 2}
      map: [word_mask: {p: 0.5, field: source}]
      corpora: {a: {binarized: a, weight: 1}, b: {binarized: b, weight: 9}}
    c: {binarized: c, weight: 1}
""",
]
shapes = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 14))


@pytest.fixture
def random_scores(monkeypatch):
    def agreements(trainer, target, each, key):
        return np.random.default_rng(key).normal(size=len(list(each))).tolist()

    monkeypatch.setattr(probes, "agreements", agreements)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.sampled_from(RECIPES), st.lists(shapes, min_size=1, max_size=3), st.booleans()
)
def test_no_row_is_two_uses_ahead_whatever_the_ranks_do(
    task_for, random_scores, recipe, legs, apart
):
    uses, saved, checks = Counter(), None, 0
    flags = "--one-corpus-batches" * apart
    for ranks, freq, updates in [*legs, (2, 1, 45)]:
        run = Run(task_for, recipe, ranks, freq, flags, saved)
        for _ in range(updates):
            before = run.updates
            rows = origins(run.update())
            assert recipe is not STEPS or {s for s, _ in rows} <= allowed_at(before)
            uses.update(rows)
            if run.is_between_rounds:
                # Rows that a resume put back are the next of their corpus to come.
                assert_fair(uses + Counter(run.owed_rows()))
                checks += 1
        saved = run.saved()
    assert checks


def test_a_stream_owes_the_next_epoch_no_rows(task_for):
    recipe = """
    train:
      schedule_by: updates
      corpora:
        a: {binarized: a, weight: 1}
        b: {binarized: b, weight: {0: 1, 6: 0}}
        new: {synthetic: {length: 5}, epoch_size: 300, weight: {0: 1, 6: 0}}
    """
    first = Run(task_for, recipe, ranks=4)
    first.update()
    run = Run(task_for, recipe, saved=first.saved())
    assert {corpus for corpus, _ in run.owed_rows()} == {0, 1, 2}
    run.rest_of_epoch()
    assert {corpus for corpus, _ in run.owed_rows()} == {1}


@pytest.mark.slow
@settings(max_examples=12)
@given(st.sampled_from(RECIPES), shapes, st.integers(0, 30))
def test_a_resumed_run_has_the_batches_of_an_unbroken_one(
    task_for, random_scores, recipe, shape, more
):
    ranks, freq, updates = shape
    run = Run(task_for, recipe, ranks, freq)
    for _ in range(updates + more):
        run.update()
    resumed = Run(task_for, recipe, ranks, freq, saved=run.saved())
    for _ in range(25):
        for ours, theirs in zip(resumed.update(), run.update(), strict=True):
            assert torch.equal(
                ours["net_input"]["src_tokens"], theirs["net_input"]["src_tokens"]
            )


def test_rows_that_were_not_trained_come_first_on_other_ranks(task_for):
    recipe = STEPS.replace("7: 0, 30: 1", "7: 1, 30: 1")
    run = Run(task_for, recipe, ranks=2)
    rows = origins([b for _ in range(3) for b in run.update()])
    run = Run(task_for, recipe, saved=run.saved())
    while sum(seed == 0 for seed, _ in rows) < 120 or not run.is_between_rounds:
        rows += origins(run.update())
    counts = Counter(row for seed, row in rows if seed == 0)
    assert len(counts) == 120
    assert max(counts.values()) <= 2


@pytest.mark.parametrize("later", [1, 3, 10, 30])
def test_an_epoch_ends_even_after_a_resume_on_fewer_ranks(task_for, later):
    recipe = f"""
    train:
      schedule_by: updates
      corpora:
        b: {{binarized: b, weight: {{0: 4, 7: 1}}}}
        c: {{binarized: c, weight: {{0: 1, 7: {later}}}}}
        a: {{binarized: a, weight: {{0: 3, 7: 1}}}}
    """
    first, early = Run(task_for, recipe, ranks=4), Counter()
    while True:
        early.update(origins(first.update()))
        if not first.steps[0].has_next():
            break
        rest = Run(task_for, recipe, saved=first.saved()).rest_of_epoch()
        assert_fair(early + Counter(origins(rest)))


def test_a_corpus_gives_its_overdue_rows_before_it_is_switched_off(task_for, caplog):
    recipe = """
    train:
      schedule_by: updates
      corpora:
        b: {binarized: b, weight: {0: 1, 9: 0}}
        c: {binarized: c, weight: 1}
    """
    first, early = Run(task_for, recipe, ranks=4), Counter()
    for _ in range(8):
        early.update(origins(first.update()))
        caplog.clear()
        rest = Run(task_for, recipe, saved=first.saved()).rest_of_epoch()
        uses = early + Counter(origins(rest))
        counts = [uses[1, row] for row in range(40)]
        if short := sum(max(max(counts) - 1 - count, 0) for count in counts):
            # Every update before the step went to them, and that was not enough.
            assert {seed for seed, _ in origins(rest[: 9 - first.updates])} == {1}
            assert f"corpus 'b' is {short} row" in caplog.text
        else:
            assert "short of an even use" not in caplog.text


def test_max_passes_caps_each_epoch_whatever_adapt_wants(task_for, monkeypatch):
    monkeypatch.setattr(probes, "agreements", lambda *_: [0.0, 1.0, 0.0])
    run, uses = (
        Run(task_for, RECIPES[1].replace("max_passes: 2", "max_passes: 3")),
        Counter(),
    )
    for _ in range(250):
        batches = run.update()
        uses.update((run.iterators[0].epoch, seed) for seed, _ in origins(batches))
    for epoch in 2, 3, 4:  # Three passes are 120 rows, a third of the usual epoch.
        rows = sum(uses[epoch, seed] for seed in range(3))
        assert rows / 3 - 1 <= uses[epoch, 1] <= 120


def test_a_change_is_refused_in_an_epoch_and_goes_on_from_the_cursors_after_it(
    task_for,
):
    fixed = "train: {epoch_size: 80, corpora: {a: {binarized: a, weight: 1}}}"
    steered = fixed.replace("weight: 1", "weight: {0: 1, 999: 2}").replace(
        "{epoch", "{schedule_by: updates, epoch"
    )
    for first, second in (fixed, steered), (steered, fixed), (steered, steered + "\n"):
        run = Run(task_for, first)
        rows = origins(run.update())
        if first.strip() != second.strip():
            with pytest.raises(ValueError, match="middle of epoch 1"):
                Run(task_for, second, saved=run.saved())
            restarted = Run(
                task_for, second, flags="--restart-epoch", saved=run.saved()
            )
            assert restarted.steps[0].n == 0
        while run.steps[0].has_next():
            rows += origins(run.update())
        run = Run(task_for, second, saved=run.saved())
        while run.steps[0].has_next():
            rows += origins(run.update())
        assert sorted(Counter(Counter(rows).values()).items()) == [(1, 80), (2, 40)]


def test_without_a_trainer_the_iterator_counts_the_updates(task_for):
    task, update = task_for(STEPS, "--update-freq 2"), 0
    for epoch in 1, 2:
        steps = iterator(
            task, max_tokens=100, epoch=epoch, num_workers=1
        ).next_epoch_itr()
        while steps.has_next():
            seeds = {seed for seed, _ in origins([next(steps), next(steps)])}
            assert seeds <= allowed_at(update)
            update += 1
    assert update > 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "weight", "line", "message"),
    [
        ("schedule_by: updates", "{0: 1, 5: -1}", 4, "0 or more"),
        ("schedule_by: updates", "{0: 1, -5: 1}", 4, "0 or more"),
        ("schedule_by: updates", "{0: 1, 9: 2, 5: 1}", 4, "rising order"),
        ("schedule_by: updates", "{1: 1, 5: 2}", 4, "value for update 0"),
        ("schedule_by: updates", "{0: 1, 5: 0}", 1, "all 0 at update 5"),
        ("schedule_by: epochs", "{0: 1, 5: 2}", 4, "schedule_by: updates"),
        ("schedule_by: steps", "1", 2, "one of epochs, updates"),
        ("adapt: {toward: nothing}", "1", 2, "no split `nothing`"),
        ("adapt: {toward: valid_lost}", "1", 2, "toward 'valid_lost'"),
        ("adapt: {toward: valid_own/y}", "1", 2, "no corpus `y`"),
        ("adapt: {toward: valid/y}", "1", 2, "no corpus 'y'"),
        ("adapt: {every: 5}", "1", 2, "needs `toward`"),
        ("adapt: {toward: valid, every: 0}", "1", 2, "1 or more"),
        ("adapt: {toward: valid, floor: 1}", "1", 2, "below 1"),
        ("adapt: valid", "{1: 1, 3: 2}", 1, "cannot also follow a schedule"),
    ],
)
def test_a_bad_schedule_or_target_is_an_error_with_its_line(
    task_for, mix, weight, line, message
):
    recipe = (
        f"train:\n  {mix}\n  corpora:\n    a: {{binarized: a, weight: {weight}}}\n"
        "valid_own: {corpora: {x: {binarized: b}}}"
    )
    with pytest.raises((ValueError, OSError), match=f"line {line}\\b.*{message}"):
        iterator(task_for(recipe))


def test_only_a_training_split_can_be_steered(task_for):
    with pytest.raises(ValueError, match="line 2.*only a training split"):
        task_for(STEPS.replace("train:", "valid:"))


def test_readers_that_count_no_updates_refuse_a_steered_mix(folder):
    rows = [{"id": n, "source": torch.ones(3)} for n in range(9)]
    mix = fx.MixedDataset([rows, rows], [{0: 1, 5: 0}, 1], schedule_by="updates")
    fx.testing.check_dataset(mix)
    stock = set_up(f"{folder / 'a'} --task translation")
    ours = set_up(f"{folder / 'a'} --task ext_translation")
    for read in (
        lambda: fx.BatchLoader(fx.SubsetDataset(mix, 0, 5), batch_size=2),
        lambda: fx.BatchLoader(mix, batch_size=2).slice(0, 5),
        lambda: stock.get_batch_iterator(mix, max_sentences=2),
        lambda: ours.get_batch_iterator(fx.SubsetDataset(mix, 0, 5), max_sentences=2),
    ):
        with pytest.raises(ValueError, match="does not count updates"):
            read()


def test_a_late_epoch_resumes_without_going_through_the_earlier(task_for, monkeypatch):
    recipe = """
    train:
      weight_by: tokens
      epoch_size: 100
      map: [word_dropout: {p: 0.2, field: target}]
      corpora: {a: {binarized: a, weight: 1}, c: {binarized: c, weight: 2}}
    """
    unbroken = iterator(task_for(recipe), epoch=40)
    steps = unbroken.next_epoch_itr()
    next(steps)
    state, task, planned = unbroken.state_dict(), task_for(recipe), []
    windows = type(fx.MixedDataset([[1]]).source.windows)
    plan = windows._plan
    monkeypatch.setattr(
        windows, "_plan", lambda s, e, c: planned.append(e) or plan(s, e, c)
    )
    resumed = iterator(task, epoch=40)
    assert resumed.first_batch
    resumed.load_state_dict(state)
    rest = [batch["target"].tolist() for batch in resumed.next_epoch_itr()]
    assert rest == [batch["target"].tolist() for batch in steps] != []
    assert set(planned) == {1, 40}
