import json
import re
import shlex

import pytest

from fairseq_ext.cli import preview
from support.commands import OPTIMIZER, TRANSFORMER
from support.corpora import batches, write_lines, write_recipe
from support.raw import RawFolder

RECIPE = """
train:
  weight_by: tokens
  corpora:
    german:
      weight: 2
      corpora:
        a: {binarized: a, filter: {min_length: 5}, map: [prepend: <BT>]}
        b: {binarized: b, ratio: 1.5, map: [word_dropout: {field: target, p: 0.3}]}
    "_$x^{\\e[31m$": {binarized: c, weight: {1: 1, 4: 0}}
valid_new: {binarized: a}
valid_leaky: {binarized: c, split: train, slice: {stop: 7}, map: [swap]}
"""


@pytest.fixture
def show(folder, capsys):
    def run(flags, recipe=RECIPE):
        line = (
            f"{folder / 'a'} --recipe {write_recipe(folder, recipe)} "
            f"--max-tokens 200 {flags}"
        )
        assert preview.main(shlex.split(line)) == 0
        output = capsys.readouterr().out
        return json.loads(output)["splits"] if "--json" in flags else output

    return run


@pytest.mark.slow
@pytest.mark.parametrize("epoch", [1, 5])
def test_the_figures_are_those_of_the_batches(show, task_for, epoch):
    figures = show(
        f"--json --epoch {epoch} --max-target-positions 13 "
        "--skip-invalid-size-inputs-valid-test --distributed-world-size 2"
    )["train"]
    found = batches(task_for(RECIPE, "--max-target-positions 13"), epoch=epoch)
    assert figures["batches"] == len(found)
    for number, corpus in enumerate(figures["corpora"].values()):
        own = [batch["target"][batch["corpus"] == number] for batch in found]
        assert corpus["rows"] == sum(map(len, own))
        assert corpus["tokens"] == sum(int(target.ne(1).sum()) for target in own)
    assert list(figures["corpora"]["german/a"]["drops"]) == [
        "min_length",
        "length limit",
    ]
    sides = [(batch["target"], batch["net_input"]["src_tokens"]) for batch in found]
    sizes = [sum(side.numel() for side in both) for both in sides]
    pads = sum(int(side.eq(1).sum()) for both in sides for side in both)
    assert figures["padding"] == pytest.approx(pads / sum(sizes))
    slowest = sum(max(sizes[at : at + 2]) for at in range(0, len(sizes), 2))
    assert figures["rank_imbalance"] == pytest.approx(1 - sum(sizes) / (2 * slowest))


@pytest.mark.slow
def test_stages_examples_leaks_and_the_plot(show, folder):
    text = show(
        f"{TRANSFORMER} {OPTIMIZER} --task ext_translation --plot {folder / 'mix.png'}"
    )
    for expected in (
        "train, from epoch 1",
        "train, from epoch 4",
        "source: <BT> w0 ",
        "german/b",
    ):
        assert expected in text
    assert "\x1b" not in text and "_$x^{\\x1b[31m$" in text
    assert "\n0 of its rows also" in text and "\n7 of its rows also" in text
    assert (folder / "mix.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_of_many_corpora_the_largest_are_shown_and_the_rest_as_one(show, folder):
    corpora = {f"c{n}": {"binarized": "b", "slice": {"stop": n}} for n in range(1, 41)}
    recipe = json.dumps({"train": {"corpora": corpora}})
    text = show(f"--plot {folder / 'mix.svg'}", recipe)
    assert re.search(r"\n\(11 others\) +66 ", text)
    assert "\n  c12\n" in text and "\n  c11\n" not in text
    legend = re.findall(r"<!-- (c\d+|\(.*\)) -->", (folder / "mix.svg").read_text())
    assert legend == [*(f"c{40 - n}" for n in range(9)), "(31 others)"]


@pytest.mark.slow
def test_the_unknown_rate(show, folder):
    (folder / "raw.de").write_text("w1 strange\n")
    (folder / "raw.en").write_text("w1\n")
    assert (
        show("--json", "train: {text: raw}")["train"]["corpora"]["train"][
            "unknown_rate"
        ]
        == 1 / 5
    )


@pytest.mark.slow
def test_the_models_own_length_limit_counts(folder, capsys):
    recipe = write_recipe(write_lines(folder, 50), "train: {binarized: .}")
    line = (
        f"{folder} --task ext_masked_lm --recipe {recipe} --max-tokens 99 "
        "--sample-break-mode eos --json"
    )
    line += (
        " --skip-invalid-size-inputs-valid-test --arch roberta --encoder-layers 1 "
        "--max-positions 10"
    )
    preview.main(shlex.split(line))
    corpus = json.loads(capsys.readouterr().out)["splits"]["train"]["corpora"]["train"]
    assert 0 < corpus["rows"] == 50 - corpus["drops"]["length limit"]["rows"] < 50


@pytest.mark.slow
def test_another_copy_of_the_plugin_may_be_the_user_dir(show, folder):
    (folder / "fairseq_ext").mkdir()
    assert "train" in show(f"--json --user-dir {folder / 'fairseq_ext'}")


def test_a_misspelt_flag_is_refused(show):
    with pytest.raises(ValueError, match="unrecognized arguments: --max-tokns"):
        show("--arch lstm --max-tokns 5")


def test_each_change_has_its_share_and_an_example(tmp_path, capsys):
    lines = "".join(f"{'lang ' * 30 * (n % 2)}wort{n % 7}\n" for n in range(400))
    raw = RawFolder(tmp_path).write({"a.de": lines, "a.en": lines}, lines.upper())
    recipe = """
    train:
      corpora:
        plain: {text: a}
        "new\\nline": {text: a, augment: [upper_case: 0.25], map: [truncate: 25]}
    valid: {text: a, slice: {stop: 1}}
    """
    corpora = raw.preview(recipe)["train"]["corpora"]
    assert corpora["plain"]["changes"] == []
    upper, *truncated = corpora["new\nline"]["changes"]
    assert upper["name"] == "upper_case"
    assert upper["share"] == pytest.approx(0.25, abs=0.04)
    assert upper["after"] == {f: text.upper() for f, text in upper["before"].items()}
    assert {(step["name"], step["share"]) for step in truncated} == {("truncate", 0.5)}

    preview.main(shlex.split(f"{raw.arguments(recipe)} --max-tokens 4000"))
    text = capsys.readouterr().out
    assert "each change touches\n  new\\nline\n    upper_case: 2" in text
    # A long row is shown where it differs.
    assert re.search(
        r"50.0%\n +source: \.\.\. .*wort\d </s>\n +-> .*lang </s>\n", text, re.I
    )
    assert "valid: 1 row in 1 batch," in text and "\x1b" not in text
    assert "1 of its rows also occurs in training" in text


def test_a_cache_that_cannot_take_hashes_costs_only_the_leaks(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))
    raw = RawFolder(tmp_path).write(
        {"a.de": "x\n", "a.en": "y\n", "cache/v2/hashes": ""}
    )
    splits = raw.preview("train: {text: a}\nvalid: {text: a}")
    assert splits["valid"]["rows"] == 1 and splits["valid"]["rows_in_training"] is None
    assert "leaks are not counted" in capsys.readouterr().err
