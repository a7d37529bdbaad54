"""ext_translation under fairseq's real commands."""

import re
from collections import Counter

import pytest

from support.commands import (
    OPTIMIZER,
    PLUGIN,
    ROOT,
    TRANSFORMER,
    checkpoint,
    logged,
    rows_of,
    run,
    same_weights,
    train,
    updates,
)
from support.corpora import origin, write_pairs, write_recipe

RECIPE = """
language_tags: [source, target]
train:
  corpora:
    a: {binarized: a, map: [word_dropout: {p: 0.2}, python: "own:unchanged"]}
    b: {binarized: b, ratio: 1.5}
    c: {binarized: c, ratio: 0.25}
valid_b: {binarized: b}
valid_c: {binarized: c}
"""
OWN = """
import itertools, torch
def unchanged(sample):
    return sample
def endless(task, split):
    for n in itertools.count():
        words = [9, 4 + n // 60, 4 + n % 60] + [5] * (n % 7)
        row = torch.tensor([*words, task.tgt_dict.eos()])
        yield {"source": row, "target": row}
"""
MODEL = f"{TRANSFORMER} --max-tokens 150"


@pytest.fixture
def command(folder):
    (folder / "own.py").write_text(OWN)
    return (
        f"{folder / 'a'} --task ext_translation "
        f"--recipe {write_recipe(folder, RECIPE)} {MODEL}"
    )


def seen(batches, epoch=None):
    return Counter(origin(row["target"]) for row in rows_of(batches, epoch))


@pytest.mark.slow
def test_a_mid_epoch_resume_ends_with_the_same_weights(folder, command):
    whole = train(f"{command} --max-epoch 3", folder / "whole")
    stop = len([batch for batch in whole if batch["epoch"] == 1]) + 5
    first = train(f"{command} --max-update {stop} --num-workers 2", folder / "parts")
    rest = train(
        f"{command} --max-epoch 3 --num-workers 1 --disable-validation",
        folder / "parts",
        start_method="spawn",
    )
    assert first + rest == whole
    assert same_weights(folder / "whole", folder / "parts")
    for epoch in (1, 2, 3):
        assert Counter(seed for seed, _ in seen(whole, epoch).elements()) == {
            0: 120,
            1: 60,
            2: 50,
        }
    assert {count for (seed, _), count in seen(whole).items() if seed == 2} == {1}
    log = (folder / "whole/log").read_text()
    assert [len(logged(log, split)) for split in ("valid", "valid_b", "valid_c")] == [
        0,
        3,
        3,
    ]
    assert len(re.findall(r"\nb +60 +26.1% ", log)) == 1


@pytest.mark.slow
def test_an_endless_generator_on_two_ranks_resumes_to_the_same_weights(folder, command):
    write_recipe(
        folder,
        "train: {corpora: {a: {binarized: a}, live: {python: 'own:endless', "
        "epoch_size: 80}}}",
    )
    whole = train(f"{command} --max-epoch 3", folder / "whole", ranks=2)
    stop = next(batch["update"] for batch in whole if batch["epoch"] == 2) + 2
    first = train(f"{command} --max-update {stop}", folder / "parts", ranks=2)
    rest = train(f"{command} --max-epoch 3 --num-workers 2", folder / "parts", ranks=2)
    assert first + rest == whole
    assert updates(folder / "parts") == whole[-1]["update"] > stop
    assert same_weights(folder / "whole", folder / "parts")
    assert sorted(row for seed, row in seen(whole).elements() if seed == 5) == list(
        range(240)
    )


@pytest.mark.slow
def test_remainder_groups_and_update_freq_across_world_sizes(folder, command):
    flags = (
        f"{command} --max-tokens 60 --update-freq 2 --skip-remainder-batch "
        "--grouped-shuffling"
    )
    whole = train(f"{flags} --max-epoch 1", folder / "whole", ranks=2)
    first = train(f"{flags} --max-update 3", folder / "parts", ranks=2)
    rest = train(f"{flags} --max-epoch 1", folder / "parts", ranks=3)
    assert seen(first + rest) == seen(whole)
    assert "--skip-remainder-batch: " in (folder / "whole/log").read_text()


@pytest.mark.slow
def test_ranks_with_different_plans_stop_and_say_why(folder, command):
    other = write_recipe(folder, RECIPE.replace("1.5", "3"), "other.yaml")
    line = (
        f"fairseq-train {command} --user-dir {PLUGIN} {OPTIMIZER} --max-epoch 1 "
        "--no-save"
    )
    output = run([line, f"{line} --recipe {other}"], cwd=folder, fails=True)
    assert output.count("`ratio` of b: 1.5 on rank 0, 3 on rank 1") == 2


@pytest.mark.slow
def test_a_stock_checkpoint_resumes_under_ours_and_the_other_way(folder):
    stock, ours = (
        f"{folder / 'c'} --task {task} {MODEL}"
        for task in ("translation", "ext_translation")
    )
    first = train(f"{stock} --max-update 3", folder / "model", ranks=2)
    output = run(
        f"fairseq-train {ours} --max-tokens 99 --user-dir {PLUGIN} {OPTIMIZER} "
        f"--save-dir {folder / 'model'}",
        fails=True,
    )
    assert "--max-tokens: 150 in the checkpoint, 99 now" in output
    second = train(f"{ours} --max-update 6", folder / "model")
    third = train(f"{ours} --max-epoch 1", folder / "model")
    assert seen(first + second + third) == {(2, row): 1 for row in range(200)}
    run(
        f"fairseq-train {stock} {OPTIMIZER} --save-dir {folder / 'model'} --max-epoch 2"
    )
    assert checkpoint(folder / "model")["extra_state"]["train_iterator"]["epoch"] == 3


@pytest.mark.slow
def test_decoding_and_validating_use_the_checkpoints_tags_and_splits(folder, command):
    bleu = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 3}'"""
    train(f"{command} --max-update 2 {bleu} --valid-subset valid_c", folder / "model")
    log = (folder / "model/log").read_text()
    assert ("valid_c_bleu" in logged(log, "valid_c")[0], logged(log, "valid_b")) == (
        True,
        [],
    )
    model = f"{folder / 'a'} --path {folder / 'model/checkpoint_last.pt'} --cpu"
    ours, short = (
        f"{model} --user-dir {PLUGIN} --task ext_translation",
        "--beam 1 --max-len-b 3",
    )

    output = run(f"fairseq-generate {ours} {short}")
    sources = dict(re.findall(r"^S-(\d+)\t(.*)", output, re.M))
    assert len(re.findall(r"^H-\d+", output, re.M)) == len(sources) == 20
    assert all(
        text.split()[:5] == ["__de__", "__en__", "w0", "w0", f"w{row}"]
        for row, text in sources.items()
    )

    (folder / "input").write_text("w1 w2\n")
    (folder / "a/dict.fr.txt").write_bytes((folder / "a/dict.de.txt").read_bytes())
    output = run(
        f"fairseq-interactive {ours} {short} -s fr -t en --input {folder / 'input'}"
    )
    assert "S-0\t__fr__ __en__ w1 w2\n" in output

    output = run(
        f"fairseq-validate {ours} --max-tokens 150 --log-format json "
        "--valid-subset valid_c"
    )
    assert (
        logged(output, "valid_c")[0]["valid_c_loss"]
        == logged(log, "valid_c")[0]["valid_c_loss"]
    )
    output = run(f"fairseq-validate {ours} --max-tokens 150 --log-format json")
    assert logged(output)[0]["valid_loss"] == logged(log, "valid_c")[0]["valid_c_loss"]

    # No lock-in: this process never imports the plugin.
    output = run(
        f"fairseq-generate {model} --task translation {short} "
        "--required-batch-size-multiple 1"
    )
    assert len(re.findall(r"^H-\d+", output, re.M)) == 20
    assert dict(re.findall(r"^S-(\d+)\t(.*)", output, re.M)) == sources


def test_tags_follow_pair_and_swap(folder, task_for):
    write_pairs(folder / "f", 3, pair="fr-en")
    task = task_for("""
language_tags: [source, target]
train:
  corpora:
    there: {binarized: f, pair: fr-en}
    back: {binarized: f, pair: fr-en, map: [swap, prepend: <BT>]}
    mirror: {binarized: f, pair: en-fr}
""")
    rows = [
        task.src_dict.string(sample["source"]) for sample in task.load_dataset("train")
    ]
    assert [row[:16] for row in rows[::3]] == [
        "__fr__ __en__ w0",
        "__en__ __fr__ <B",
        "__en__ __fr__ w0",
    ]
    with pytest.raises(
        ValueError, match="tag __es__ is not in the dictionary.*Add the line"
    ):
        task_for(
            "language_tags: source\ntrain: {synthetic: {rows: 1, length: 3}, "
            "pair: es-en}"
        ).load_dataset("train")


@pytest.mark.slow
def test_validation_can_be_combined_or_left_out(folder, command):
    train(f"{command} --max-update 1 --combine-val", folder / "both")
    [stats] = logged((folder / "both/log").read_text())
    assert re.search(r"valid_b +20 .*\nvalid_c +20 ", (folder / "both/log").read_text())
    assert float(stats["valid_loss"]) > 0
    for path in folder.glob("a/valid*"):
        path.unlink()
    write_recipe(folder, "train: {binarized: b}")
    assert train(f"{command} --max-update 1 --disable-validation", folder / "none")


@pytest.mark.slow
def test_hydra_train(folder, command):
    (folder / "run.yaml").write_text(f"""\
# @package _group_
common: {{user_dir: {PLUGIN}, cpu: true, log_format: json}}
task: {{_name: ext_translation, data: {folder / "a"}, recipe: mix.yaml}}
dataset: {{max_tokens: 150, num_workers: 0}}
optimization: {{max_update: 2, lr: [0.005]}}
optimizer: {{_name: adam}}
lr_scheduler: {{_name: fixed}}
criterion: {{_name: cross_entropy}}
checkpoint: {{save_dir: {folder / "model"}}}
model:
  _name: transformer
  base_layers: 0
  encoder: {{layers: 1, embed_dim: 32, ffn_embed_dim: 32}}
  decoder: {{layers: 1, embed_dim: 32, input_dim: 32, output_dim: 32}}
""")
    line = f"fairseq-hydra-train --config-dir {folder} --config-name run"
    output = run(line, cwd=folder)
    assert updates(folder / "model") == 2
    assert "valid_b_loss" in output and "valid_c_loss" in output
    assert checkpoint(folder / "model")["cfg"].task.recipe == str(folder / "mix.yaml")
    write_recipe(folder, "train: {binarised: a}")
    output = run(line, cwd=folder, fails=True)
    assert "Did you mean `binarized`" in output and "TypeError" not in output


@pytest.mark.slow
def test_the_example_of_a_users_own_task(folder):
    own = f"--user-dir {ROOT / 'scripts/examples/own_task'} --task translation_and_copy"
    output = run(
        f"fairseq-train {folder / 'a'} {own} {MODEL} {OPTIMIZER} --max-epoch 2 "
        "--no-save",
        cwd=folder,
    )
    epochs = logged(output, "train")
    steps = int(epochs[0]["train_num_updates"])
    assert float(epochs[0]["train_bsz"]) * steps == pytest.approx(120 + 60 + 10, abs=1)
    assert float(epochs[1]["train_loss"]) < float(epochs[0]["train_loss"])


def test_importing_the_package_first_registers_the_tasks_once():
    from argparse import Namespace

    from fairseq import tasks, utils

    before = dict(tasks.TASK_REGISTRY)
    utils.import_user_module(Namespace(user_dir=str(PLUGIN)))
    assert before == tasks.TASK_REGISTRY
    assert len([name for name in before if name.startswith("ext_")]) == 9
