"""``--skip-updates`` takes some batches out, and leaves all others as they were."""

import logging

import pytest

from support.commands import (
    PLUGIN,
    TRANSFORMER,
    run,
    train,
    updates,
)
from support.corpora import make_dictionary, write_pairs, write_recipe
from support.tracing import assert_traced, traced

PLAIN = "train: {corpora: {a: {binarized: a, ratio: 0.5}, b: {binarized: b}}}"
SCHEDULED = """
train:
  schedule_by: updates
  corpora:
    a: {binarized: a, weight: {0: 1, 6: 0, 15: 2}, map: [word_dropout: 0.2]}
    b: {binarized: b, weight: 1}
"""


def without(turns, numbers):
    return [turn for number, turn in enumerate(turns, 1) if number not in numbers]


@pytest.mark.parametrize("recipe", [PLAIN, SCHEDULED], ids=["plain", "scheduled"])
@pytest.mark.parametrize("flags", ["", "--update-freq 3"])
def test_giving_the_flag_again_at_any_resume_skips_nothing_more(launch, recipe, flags):
    expected = without(launch(recipe, flags).train(26), {3, 8, 9, 10, 11, 12, 17})
    flags, found, saved = f"{flags} --skip-updates 3,8-12,17", [], None
    for _ in expected:
        resumed = launch(recipe, flags, saved=saved)
        found, saved = found + resumed.train(1), resumed.saved()
    assert found == expected


@pytest.mark.parametrize("recipe", [PLAIN, SCHEDULED], ids=["plain", "scheduled"])
def test_the_rest_of_an_epoch_and_whole_epochs_can_be_skipped(launch, recipe):
    first = launch(recipe)
    turns, saved = first.train(5), first.saved()
    turns += first.train(70)
    assert first.iterator.epoch > 3
    assert launch(recipe, "--skip-updates 6-60", saved=saved).train(15) == turns[60:]
    assert launch(recipe, "--skip-updates 1-60").train(15) == turns[60:]


def test_a_number_means_the_same_batch_though_an_overflow_does_not_recur(launch):
    first = launch(PLAIN)
    first.train(2)
    saved, turns = first.saved(), first.train(9, overflows=[1, 2])
    for _ in range(2):  # The second time, the journal ends with the run that skipped.
        again = launch(PLAIN, "--skip-updates 6", saved=saved).train(8)
        assert again == without(turns, {6})  # Two updates before it, and two overflows.


def test_a_later_number_is_one_of_the_run_that_wrote_the_checkpoint(launch):
    first = launch(PLAIN, "--skip-updates 2-3")
    first.train(4)
    saved, turns = first.saved(), first.train(6)
    for numbers in ("7", "2-3,7"):
        again = launch(PLAIN, f"--skip-updates {numbers}", saved=saved).train(5)
        assert again == without(turns, {3})


def test_a_skip_that_is_still_to_come_needs_the_flag(launch):
    turns, first = launch(PLAIN).train(8), launch(PLAIN, "--skip-updates 6")
    first.train(4)
    assert launch(PLAIN, saved=first.saved()).train(4) == turns[4:]


def test_a_number_that_would_stand_for_other_batches_is_refused(launch):
    first = launch(PLAIN)
    first.train(2)
    early = first.saved()
    first.train(2)
    later = first.saved()
    first.train(4)
    larger = "--update-freq 2 --skip-updates 7"
    with pytest.raises(ValueError, match="update 7.*\n  --update-freq: 1 then, 2 now"):
        launch(PLAIN, larger, saved=later)
    turns = launch(PLAIN, "--update-freq 2", saved=later).train(4)
    with pytest.raises(ValueError, match="cannot find update 7"):
        launch(PLAIN, larger, saved=early)  # Updates 3 and 4 were smaller.
    assert launch(PLAIN, larger, saved=later).train(3) == without(turns, {3})


def test_a_skip_that_is_still_to_come_needs_updates_of_the_same_size(launch):
    first = launch(PLAIN, "--skip-updates 6")
    first.train(4)
    with pytest.raises(ValueError, match="cannot find update 6"):
        launch(PLAIN, "--skip-updates 6 --update-freq 2", saved=first.saved())


@pytest.mark.parametrize("has_journal", [True, False])
@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        (PLAIN.replace("0.5", "0.6"), "", "ratio"),
        (PLAIN, "--max-tokens 80", "--max-tokens: 100 then, 80 now"),
        (PLAIN, "--reset-dataloader", "--reset-dataloader"),
        (PLAIN, "", "the data of b"),
    ],
)
def test_a_number_is_refused_after_an_edit_until_a_run_has_come_to_it(
    launch, folder, recipe, flags, cause, has_journal
):
    first = launch(PLAIN)
    first.train(end := len(first.iterator))
    saved, skip = first.saved(), f"{flags} --skip-updates {end + 2}"
    first.train(4)
    if not has_journal:
        (folder / "model" / "fairseq-ext.journal").unlink()
    if "data" in cause:
        write_pairs(folder / "b", 40, 3)
    with pytest.raises(ValueError, match=f"(?s)cannot find update {end + 2}.*{cause}"):
        launch(recipe, skip, saved=saved)
    turns = launch(recipe, flags, saved=saved).train(4)
    assert launch(recipe, skip, saved=saved).train(3) == without(turns, {2})


def test_a_run_that_began_with_a_reset_can_skip_after_a_later_resume(launch):
    first = launch(PLAIN)
    first.train(3)
    second = launch(PLAIN, "--reset-dataloader", saved=first.saved())
    second.train(2)
    saved, turns = second.saved(), second.train(4)
    assert launch(PLAIN, "--skip-updates 7", saved=saved).train(3) == without(
        turns, {2}
    )


@pytest.mark.slow
def test_a_new_shard_and_a_new_seed_in_each_epoch_are_no_edit(folder):
    line = (
        f"{folder / 'b'}:{folder / 'a'} --task ext_translation {TRANSFORMER} "
        "--batch-size 20 --required-batch-size-multiple 1 --disable-validation "
        "--update-ordered-indices-seed --save-interval-updates 3"
    )
    first = train(f"{line} --max-update 5", folder / "first")
    assert [batch["epoch"] for batch in first] == [1, 1, 2, 2, 2]
    line += f" --restore-file {folder / 'first' / 'checkpoint_2_3.pt'} --max-update 4"
    second = train(f"{line} --skip-updates 4", folder / "second")
    assert batch_rows(second) == batch_rows(first[4:])


def test_an_update_that_the_checkpoint_has_cannot_be_skipped(launch):
    first = launch(PLAIN)
    first.train(4)
    with pytest.raises(ValueError, match="cannot skip update 4.*--restore-file"):
        launch(PLAIN, "--skip-updates 4-5", saved=first.saved())


@pytest.mark.parametrize("recipe", [PLAIN, SCHEDULED], ids=["plain", "scheduled"])
def test_the_table_counts_the_skipped_rows_as_dropped(launch, recipe, caplog):
    skipped = launch(recipe).train(4)[2:]
    with caplog.at_level(logging.INFO):
        again = launch(recipe, "--skip-updates 3-4")
        turns = again.train(len(again.iterator) - 2)
    table = [r.figures for r in caplog.records if hasattr(r, "figures")][-1].values()
    drops = [corpus["drops"].get("--skip-updates", {"rows": 0}) for corpus in table]
    assert sum(drop["rows"] for drop in drops) == sum(map(len, skipped))
    assert sum(corpus["rows"] for corpus in table) == sum(map(len, turns))


def batch_rows(batches):
    return [(batch["rank"], batch["rows"]) for batch in batches]


@pytest.mark.slow
def test_two_ranks_are_killed_traced_and_go_on_elsewhere_without_an_update(folder):
    recipe, words = write_recipe(folder, PLAIN), make_dictionary()
    line = (
        f"{folder / 'a'} --task ext_translation --recipe {recipe} {TRANSFORMER} "
        "--max-tokens 64 --update-freq 2 --max-update 9 --save-interval-updates 2 "
        "--disable-validation"
    )
    first = train(line, folder / "first", ranks=2, kill_after=7)
    assert updates(folder / "first") == 6
    assert_traced(folder / "first", first, words)
    start = folder / "first" / "checkpoint_1_2.pt"
    line += f" --restore-file {start} --skip-updates 3-4 --max-update 4"
    second = train(line, folder / "second", ranks=2)
    assert batch_rows(b for b in second if b["update"] == 3) == batch_rows(
        b for b in first if b["update"] == 5
    )
    assert_traced(
        folder / "second", [b for b in first if b["update"] < 3] + second, words
    )


HYDRA = """\
# @package _group_
task:
  _name: ext_translation
  data: {0}/a
  recipe: {0}/mix.yaml
  skip_updates: [2, 4-5]
common: {{cpu: true, user_dir: {1}}}
dataset: {{max_tokens: 100, num_workers: 0, disable_validation: true}}
optimization: {{max_update: 4, lr: [0.001]}}
checkpoint: {{save_dir: {0}/hydra}}
optimizer: {{_name: adam}}
criterion: {{_name: cross_entropy}}
lr_scheduler: {{_name: fixed}}
model: {{_name: transformer, encoder: {{layers: 1}}, decoder: {{layers: 1}}}}
"""


@pytest.mark.slow
def test_hydra_takes_a_list_of_updates(folder, launch):
    launch(PLAIN).train(7)
    (folder / "own.yaml").write_text(HYDRA.format(folder, PLUGIN))
    run(f"fairseq-hydra-train --config-dir {folder} --config-name own", cwd=folder)
    for now, before in (1, 1), (2, 3), (3, 6), (4, 7):
        assert traced(folder / "hydra", now) == [
            {**row, "update": now} for row in traced(folder / "model", before)
        ]
