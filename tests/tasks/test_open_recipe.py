"""open_recipe gives the dataset that fairseq-train loads."""

import pickle
import sys

import pytest
from hydra.core.global_hydra import GlobalHydra

from fairseq_ext import BatchLoader, open_recipe
from fairseq_ext.tasks.held_out import HeldOutCheck
from support.corpora import (
    assert_same,
    make_dictionary,
    origins,
    set_up,
    write_lines,
    write_pairs,
    write_recipe,
)
from support.speech import write_speech

MIX = """
language_tags: [source, target]
train:
  corpora:
    b: {binarized: b, ratio: 1.5, map: [word_dropout: 0.3]}
    c: {binarized: c, ratio: 0.25}
valid_b: {binarized: b}
valid_c: {binarized: c}
"""
LINES = "train: {binarized: data, ratio: 1.5}"
#: For each task: its recipe, then the same settings as flags and as options.
CASES = {
    "ext_translation": (LINES, "--left-pad-target", {"left_pad_target": True}),
    "ext_language_modeling": (
        LINES,
        "--tokens-per-sample 16 --add-bos-token",
        {"tokens_per_sample": 16, "add_bos_token": True},
    ),
    "ext_masked_lm": (LINES, "--tokens-per-sample 16", {"tokens_per_sample": 16}),
    "ext_denoising": (
        LINES,
        "--tokens-per-sample 32 --mask 0.3 --replace-length 1 --rotate 0",
        {"tokens_per_sample": 32, "mask": 0.3, "replace_length": 1, "rotate": 0},
    ),
    "ext_sentence_prediction": (
        "train: {records: rows.csv}",
        "--init-token 0 --regression-target --arch roberta",
        {"init_token": 0, "regression_target": True},
    ),
    "ext_audio_pretraining": (
        "train: {task: data}",
        "--enable-padding",
        {"enable_padding": True},
    ),
    "ext_speech_to_text": ("train: {task: data}", "", {}),
}


def write_data(folder, task):
    data = folder / "data"
    if task == "ext_translation":
        write_pairs(data, 30)
    elif "audio" in task or "speech" in task:
        write_speech(data, task.removeprefix("ext_"), 6)
    else:
        write_lines(data, 30)
        make_dictionary(tags=()).save(str(data / "dict.txt"))
        (folder / "rows.csv").write_text("input0,label\nw1 w2,0.5\nw3,1.5\n")
    return data


@pytest.mark.slow
@pytest.mark.parametrize("task", CASES)
def test_each_task_gives_the_batches_of_its_command_line(tmp_path, task):
    text, flags, options = CASES[task]
    data, recipe = write_data(tmp_path, task), write_recipe(tmp_path, text)
    line = f"{data} --task {task} --recipe {recipe} --seed 5 {flags}"
    expected = set_up(line).load_dataset("train")
    found = open_recipe(recipe, data=data, task=task, seed=5, **options)
    assert len(found) == len(expected) > 0
    ours, theirs = (list(BatchLoader(d, batch_size=4)) for d in (found, expected))
    assert_same(ours, theirs, ignore=())


@pytest.mark.slow
@pytest.mark.parametrize("task", CASES)
def test_each_tasks_validation_rows_hash_alike_in_every_run(tmp_path, task):
    text, flags, _ = CASES[task]
    data, recipe = write_data(tmp_path, task), write_recipe(tmp_path, text)
    hashes = set()
    for _ in range(2):
        own = set_up(
            f"{data} --task {task} --recipe {recipe} --valid-subset train {flags}"
        )
        own.load_dataset("train")
        hashes.add(HeldOutCheck(own.ext_splits).state()["scored"])
    assert len(hashes) == 1 and None not in hashes


def test_it_leaves_the_command_line_and_hydra_alone(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py", "--user-dir", "nowhere", "--help"])
    monkeypatch.setattr(GlobalHydra.instance(), "hydra", "the caller's")
    monkeypatch.chdir(folder)
    write_recipe(folder, MIX)
    rows = open_recipe("mix.yaml", data="a", source_lang="de", target_lang="en")
    assert (len(rows), rows.corpus_names) == (110, ["b", "c"])
    assert rows[0]["source"][:2].tolist() == [66, 67]  # __de__ __en__
    assert GlobalHydra.instance().hydra == "the caller's"
    assert len(pickle.loads(pickle.dumps(rows))) == 110


def test_the_seed_chooses_the_rows(folder):
    recipe = write_recipe(folder, MIX)
    opened = [open_recipe(recipe, data=folder / "a", seed=seed) for seed in (1, 1, 2)]
    first, again, other = (
        sorted(origins(BatchLoader(rows, batch_size=50))) for rows in opened
    )
    assert first == again != other


def test_other_splits_are_the_recipes_or_else_the_data_folders(folder):
    recipe = write_recipe(folder, MIX)
    sizes = {
        split: len(open_recipe(recipe, split, data=folder / "a"))
        for split in ("valid_b", "valid", "test")
    }
    assert sizes == {"valid_b": 20, "valid": 40, "test": 20}


@pytest.mark.parametrize("seed", [None, 1])
def test_padding_to_a_multiple_counts_against_the_budget(folder, seed):
    recipe = write_recipe(folder, MIX)
    rows = open_recipe(recipe, data=folder / "a", required_seq_len_multiple=8)
    found = list(BatchLoader(rows, max_tokens=100, seed=seed))
    sides = [t for b in found for t in (b["target"], b["net_input"]["src_tokens"])]
    assert all(side.shape[1] % 8 == 0 and side.numel() <= 100 for side in sides)
    assert len(origins(found)) == len(rows)


def test_a_length_limit_holds_or_is_refused_by_name(folder):
    recipe = write_recipe(folder, "train: {binarized: c, ratio: 0.1}")
    for name in "max_source_positions", "max_target_positions":
        with pytest.raises(ValueError, match=f"cannot honour `{name}`.*longer than 13"):
            open_recipe(recipe, data=folder / "a", **{name: 13})
        assert len(open_recipe(recipe, data=folder / "a", **{name: 14})) == 20
    rows = open_recipe(
        recipe, data=folder / "a", max_source_positions=10, truncate_source=True
    )
    assert max(len(row["source"]) for row in rows) == 10


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sorce_lang": "de"}, TypeError, "`sorce_lang` .* Did you mean `source_lang`"),
        ({"max_tokens": 100}, TypeError, "no option `max_tokens`"),
        ({"corpus_metrics": True}, TypeError, "no option `corpus_metrics`"),
        ({"task": "translation"}, ValueError, "Choose from .*ext_translation"),
        ({"split": "dev"}, FileNotFoundError, "no split 'dev'; it has train, valid_b"),
        ({"path": "gone.yaml"}, FileNotFoundError, "gone.yaml"),
    ],
)
def test_a_wrong_argument_is_named(folder, arguments, error, message):
    usual = {"path": write_recipe(folder, MIX), "data": folder / "a"}
    with pytest.raises(error, match=message):
        open_recipe(**{**usual, **arguments})


def test_a_training_split_gets_the_checks_before_training(folder):
    mix = "{corpora: {a: {binarized: a}, f: {binarized: f, pair: de-fr}}}"
    write_pairs(folder / "f", 20, pair="de-fr")
    options = {"data": folder / "a", "source_lang": "de", "target_lang": "en"}
    with pytest.raises(ValueError, match="trains de into both en and fr"):
        open_recipe(write_recipe(folder, f"train: {mix}"), **options)
    allowed = write_recipe(folder, f"allow: [untagged_directions]\ntrain: {mix}")
    assert len(open_recipe(allowed, **options)) == 140
