"""Each of fairseq's commands honours our flags, or refuses them by name."""

import re
import shlex

import pytest
import torch
from fairseq import checkpoint_utils, options

from fairseq_ext.tasks.flags import OPTIONS, flag_of
from support.commands import OPTIMIZER, PLUGIN, TRANSFORMER, logged, run
from support.corpora import write_lines, write_pairs, write_recipe, write_rows

PARSERS = {
    "train": options.get_training_parser,
    "validate": options.get_validation_parser,
    "generate": options.get_generation_parser,
    "interactive": options.get_interactive_generation_parser,
    "eval-lm": options.get_eval_lm_parser,
}
REFUSED = {
    "train": "",
    "validate": "--restart-epoch",
    "generate": "--restart-epoch --keep-valid-subset",
    "interactive": "--restart-epoch --keep-valid-subset --corpus-metrics "
    "--one-corpus-batches",
    "eval-lm": "--restart-epoch --keep-valid-subset --corpus-metrics",
}


def parsed(command, flags):
    line = f"data --task ext_translation {flags} {'-a lstm' * (command == 'train')}"
    return options.parse_args_and_arch(PARSERS[command](), shlex.split(line))


@pytest.mark.parametrize("command", PARSERS)
def test_a_flag_that_a_command_cannot_honour_is_refused_by_name(command, capsys):
    switches = {
        flag_of(k): k for k, (default, _) in OPTIONS.items() if default is False
    }
    taken = [flag for flag in switches if flag not in REFUSED[command]]
    args = parsed(command, " ".join(taken))
    assert all(getattr(args, switches[flag]) for flag in taken)
    for flag in REFUSED[command].split():
        with pytest.raises(SystemExit):
            parsed(command, flag)
        assert f"{flag}: fairseq-{command} cannot honour it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--recipe {a}", "valid_a,valid_b"),
        ("--recipe {a} --keep-valid-subset", "valid"),
        ("--keep-valid-subset --recipe {a}", "valid"),
        ("--recipe {a} --valid-subset x --keep-valid-subset", "x"),
        ("--valid-subset valid --recipe {a}", "valid"),
        ("--recipe {a} --recipe {c}", "valid_c"),
    ],
)
def test_the_validation_splits_follow_the_flags_in_any_order(tmp_path, flags, expected):
    a = write_recipe(tmp_path, "valid_a: {task: a}\nvalid_b: {task: b}", "a.yaml")
    c = write_recipe(tmp_path, "valid_c: {task: c}", "c.yaml")
    args = parsed("validate", flags.format(a=a, c=c))
    assert (args.valid_subset, type(args.valid_subset)) == (expected, str)


# The data folder has 20 rows in each held-out split. `first.yaml`, which our and the
# adopted checkpoint were made with, takes 10 rows, and `second.yaml` takes 6.
LM = (
    "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 32 "
    "--decoder-ffn-embed-dim 64 --decoder-attention-heads 2 --decoder-input-dim 32 "
    "--decoder-output-dim 32 --tokens-per-sample 32 --sample-break-mode eos"
)
MODELS = {"translation": f"{TRANSFORMER} -s de -t en", "language_modeling": LM}
STEP = f"{OPTIMIZER} --batch-size 50 --num-workers 0 --required-batch-size-multiple 1"
KINDS = ("stock", "adopted", "ours")


def write_recipes(folder):
    for name, rows in ("first", 10), ("second", 6):
        node = f"{{binarized: data, slice: {{stop: {rows}}}}}"
        text = "".join(f"{split}: {node}\n" for split in ("train", "valid", "test"))
        write_recipe(folder, text, f"{name}.yaml")


def make_checkpoints(folder, task):
    """Save stock/, adopted/ and ours/model.pt, all for the dictionaries in data/."""
    write_recipes(folder)
    ours = f"--task ext_{task} --recipe first.yaml"
    for kind, flags in (
        ("stock", f"--task {task}"),
        ("ours", f"--user-dir {PLUGIN} {ours}"),
    ):
        run(
            f"fairseq-train data {flags} {MODELS[task]} {STEP} --max-update 1 "
            f"--disable-validation --save-dir {kind}",
            cwd=folder,
        )
        (folder / kind / "checkpoint_last.pt").rename(folder / kind / "model.pt")
    words = "dict.de.txt -s de -t en" if task == "translation" else "dict.txt"
    run(
        f"fairseq-ext adopt stock/model.pt {ours} --dict data/{words} --dest adopted",
        cwd=folder,
    )
    return folder


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    write_pairs(folder / "data", 30)
    write_recipe(folder, "language_tags: [target]\ntest: {task: data}", "tags.yaml")
    return make_checkpoints(folder, "translation")


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    write_lines(folder / "data", 30)
    write_rows(folder / "data/test", [torch.tensor([4, 5, 2])] * 20)
    return make_checkpoints(folder, "language_modeling")


def ran(command, folder, kind, flags, task="translation"):
    place = "--finetune-from-model" if command == "train" else "--path"
    data = "adopted" if kind == "adopted" and "--recipe" in flags else "data"
    return run(
        f"fairseq-{command} {data} --user-dir {PLUGIN} --task ext_{task} --cpu "
        f"{place} {kind}/model.pt --num-workers 0 --log-format json {flags}",
        cwd=folder,
    )


def sweep(test):
    test = pytest.mark.parametrize("kind", KINDS)(test)
    recipes = pytest.mark.parametrize("recipe", ["", "--recipe second.yaml"])
    return pytest.mark.slow(recipes(test))


@sweep
def test_train(pairs, kind, recipe):
    flags = f"{MODELS['translation']} {STEP} --max-update 1 --no-save --corpus-metrics"
    output = ran("train", pairs, kind, f"{flags} {recipe}")
    [train], [valid] = logged(output, "train"), logged(output)
    assert float(train["train_bsz"]) == (6 if recipe else 30)
    assert float(valid["valid_bsz"]) == (6 if recipe else 20)
    assert "valid_mean_nll_loss" in valid


@sweep
def test_validate(pairs, kind, recipe):
    flags = f"--batch-size 50 --corpus-metrics {recipe}"
    [valid] = logged(ran("validate", pairs, kind, flags))
    # It alone takes its settings from the checkpoint, and so that one's recipe.
    assert float(valid["valid_bsz"]) == (6 if recipe else 20 if kind == "stock" else 10)
    assert "valid_mean_nll_loss" in valid


@sweep
def test_generate(pairs, kind, recipe):
    flags = f"--beam 1 --max-len-b 2 -s de -t en --corpus-metrics {recipe}"
    output = ran("generate", pairs, kind, flags)
    assert len(re.findall(r"^H-\d+", output, re.M)) == (6 if recipe else 20)
    assert "chrF" in output


@sweep
def test_interactive(pairs, kind, recipe):
    (pairs / "input").write_text("W1 W2\n")
    (pairs / "lower.py").write_text("def lower(line):\n    return line.lower()\n")
    write_recipe(pairs, "train: {text: none, preprocess: [lower:lower]}", "lower.yaml")
    flags = "--beam 1 --max-len-b 2 -s de -t en --input input"
    flags += " --recipe lower.yaml" * bool(recipe)
    source = "w1 w2" if recipe else "<unk> <unk>"
    assert f"S-0\t{source}\n" in ran("interactive", pairs, kind, flags)


@sweep
def test_eval_lm(lines, kind, recipe):
    flags = f"--sample-break-mode eos --tokens-per-sample 32 --batch-size 4 {recipe}"
    output = ran("eval-lm", lines, kind, flags, "language_modeling")
    assert f"Evaluated {3 * (6 if recipe else 20)} tokens" in output


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_recipe_cannot_give_tags_to_a_model_trained_without(pairs, kind):
    overrides = {"task": "ext_translation", "data": str(pairs / "data")}
    overrides["recipe"] = str(pairs / "tags.yaml")
    with pytest.raises(ValueError, match="Remove `language_tags`"):
        checkpoint_utils.load_model_ensemble_and_task(
            [str(pairs / kind / "model.pt")], overrides
        )


@pytest.mark.slow
def test_validate_refuses_a_recipe_for_a_checkpoint_of_another_task(lines):
    overrides = {"task": "ext_masked_lm", "recipe": str(lines / "second.yaml")}
    with pytest.raises(ValueError, match="--recipe cannot .* task language_modeling"):
        checkpoint_utils.load_checkpoint_to_cpu(
            str(lines / "stock/model.pt"), overrides
        )
