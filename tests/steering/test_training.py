"""`adapt`, `--corpus-metrics` and `report`, under fairseq-train."""

import json
import re
import shutil

import pytest
import torch
import yaml

from fairseq_ext.cli import report
from support.commands import (
    PLUGIN,
    TRANSFORMER,
    checkpoint,
    logged,
    rows_of,
    run,
    same_weights,
    train,
)
from support.corpora import make_dictionary, sentences, write_recipe, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("steering")]

MIX = """
train:
  corpora:
    all:
      adapt: {toward: valid/good, every: 4}
      corpora: {good: {binarized: good}, junk: {binarized: junk}}
valid:
  corpora: {good: {binarized: good}, junk: {binarized: junk}}
"""


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The targets of `good` use the first half of the words, and of `junk` the rest."""
    folder = tmp_path_factory.mktemp("steering")
    for seed, name in enumerate(("good", "junk")):
        for split, size in ("train", 300), ("valid", 30):
            rows = sentences(size, seed + 2 * size)
            targets = [torch.where(r > 2, 4 + r % 30 + 30 * seed, r) for r in rows]
            write_rows(folder / name / f"{split}.de-en.de", rows)
            write_rows(folder / name / f"{split}.de-en.en", targets)
        for language in ("de", "en"):
            make_dictionary().save(str(folder / name / f"dict.{language}.txt"))
    return (
        f"{folder / 'good'} --task ext_translation "
        f"--recipe {write_recipe(folder, MIX)} "
        f"{TRANSFORMER} --max-tokens 150 --log-interval 5 --corpus-metrics "
        "--criterion label_smoothed_cross_entropy --label-smoothing 0.1"
    )


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    more = f"--max-update 30 --validate-interval-updates 10 --log-file {folder}/plain"
    return folder, train(f"{flags} {more}", folder)


def last_weights(folder):
    stats = logged((folder / "log").read_text(), "train_inner")[-1]
    return {k[7:]: float(v) for k, v in stats.items() if k.startswith("weight/")}


def assert_adds_up(stats, prefix=""):
    names = [key.partition("share/")[2] for key in stats if "share/" in key]
    shares = [float(stats[f"{prefix}share/{name}"]) for name in names]
    losses = [float(stats[f"{prefix}nll_loss/{name}"] or 0) for name in names]
    assert sum(shares) == pytest.approx(1, abs=1e-4)
    total = sum(share * loss for share, loss in zip(shares, losses, strict=True))
    assert total == pytest.approx(float(stats[f"{prefix}nll_loss"]), abs=2e-3)


def test_adapt_moves_the_weight_to_the_corpus_that_helps(unbroken):
    folder, batches = unbroken
    assert last_weights(folder)["all/good"] > 0.9
    late = [row["corpus"] for row in rows_of(batches[-8:])]
    assert late.count(0) > 0.85 * len(late)
    assert (
        "update 28: adapt set the weights: all/good 0.9" in (folder / "log").read_text()
    )


@pytest.mark.parametrize("stop", [8, 13])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(
    flags, unbroken, tmp_path, stop
):
    more = f"{flags} --max-update 30 --save-interval-updates {stop}"
    train(more, tmp_path, kill_after=stop + 1)
    train(more, tmp_path)
    assert same_weights(tmp_path, unbroken[0])
    assert last_weights(tmp_path) == last_weights(unbroken[0])


def test_probes_and_metrics_leave_the_run_as_it_would_be(flags, tmp_path):
    """At a rate of 0 the probes run, and the weights stay as a schedule keeps them."""
    recipe = re.search(r"--recipe (\S+)", flags)[1]
    steps = ", ".join(f"{update}: 1" for update in range(0, 16, 4))
    adapting = MIX.replace("every: 4", "every: 4, rate: 0")
    scheduled = re.sub(
        "adapt:.*", f"schedule_by: updates\n      temperature: {{{steps}}}", MIX
    )
    for name, text in {"adapting": adapting, "scheduled": scheduled}.items():
        path = f"{recipe}.{name}"
        with open(path, "w") as file:
            file.write(text)
        own = flags if name == "adapting" else flags.replace("--corpus-metrics", "")
        train(
            f"{own} --recipe {path} --max-update 12 --checkpoint-activations",
            tmp_path / name,
        )
    assert "adapt set the weights" in (tmp_path / "adapting/log").read_text()
    assert "share/" not in (tmp_path / "scheduled/log").read_text()
    assert same_weights(tmp_path / "adapting", tmp_path / "scheduled")
    first, second = (
        checkpoint(tmp_path / name)["last_optimizer_state"]["state"]
        for name in ("adapting", "scheduled")
    )
    assert all(
        torch.equal(first[n]["exp_avg_sq"], second[n]["exp_avg_sq"]) for n in first
    )


def test_on_two_ranks_and_then_on_one_no_row_is_repeated(flags, tmp_path):
    more = f"{flags} --update-freq 2 --best-checkpoint-metric mean_nll_loss"
    first = train(f"{more} --max-update 6", tmp_path / "two", ranks=2)
    log = (tmp_path / "two/log").read_text()
    assert_adds_up(logged(log, "train_inner")[0])
    assert_adds_up(valid := logged(log)[-1], "valid_")
    mean = (
        float(valid["valid_nll_loss/good"]) + float(valid["valid_nll_loss/junk"])
    ) / 2
    assert checkpoint(tmp_path / "two")["extra_state"]["best"] == pytest.approx(
        mean, abs=2e-3
    )
    assert last_weights(tmp_path / "two")["all/good"] > 0.6
    shutil.copytree(tmp_path / "two", tmp_path / "one")
    rest = train(f"{more} --max-update 30", tmp_path / "one")
    good = [tuple(r["source"][:3]) for r in rows_of(first + rest) if r["corpus"] == 0]
    uses = [good.count(row) for row in set(good)]
    assert len(uses) == 300
    assert max(uses) - min(uses) <= 2  # The last round is not over.


def test_adapt_works_in_half_precision(flags, tmp_path):
    half = "--fp16 --fp16-no-flatten-grads --fp16-init-scale 4"
    train(f"{flags} {half} --max-update 10 --disable-validation", tmp_path)
    assert last_weights(tmp_path)["all/good"] > 0.7


def test_shares_times_losses_add_up_to_fairseqs_own(unbroken):
    log = (unbroken[0] / "log").read_text()
    for tag, prefix in ("train_inner", ""), ("train", "train_"), ("valid", "valid_"):
        assert logged(log, tag)
        for stats in logged(log, tag):
            assert_adds_up(stats, prefix)


def test_bleu_by_corpus_is_that_of_each_corpus_alone(flags, unbroken):
    folder = unbroken[0]
    recipe = re.search(r"--recipe (\S+)", flags)[1]
    with open(f"{recipe}.bleu", "w") as file:
        file.write(
            f"{MIX}valid_good: {{binarized: good}}\nvalid_junk: {{binarized: junk}}"
        )
    generation = json.dumps({"beam": 1, "min_len": 6, "max_len_b": 9})
    overrides = {
        "recipe": f"{recipe}.bleu",
        "eval_bleu": True,
        "eval_bleu_args": generation,
    }
    output = run(
        f"fairseq-validate {flags.split()[0]} --user-dir {PLUGIN} "
        f"--task ext_translation --path {folder}/checkpoint_last.pt "
        "--valid-subset valid,valid_good,valid_junk --max-tokens 200 --cpu "
        f"--log-format json --model-overrides {json.dumps(repr(overrides))}"
    )
    [mixed] = logged(output)
    alone = [
        float(logged(output, f"valid_{n}")[0][f"valid_{n}_bleu"])
        for n in ("good", "junk")
    ]
    assert [float(mixed[f"valid_bleu/{name}"]) for name in ("good", "junk")] == alone
    assert alone[0] > alone[1]
    assert float(mixed["valid_mean_bleu"]) == pytest.approx(sum(alone) / 2, abs=0.011)


@pytest.mark.parametrize("name", ["log", "plain"])
def test_the_report_has_tables_a_plot_and_weights_to_paste(
    unbroken, tmp_path, capsys, name
):
    folder = unbroken[0]
    assert report.main([str(folder / name), "--plot", str(tmp_path / "run.png")]) == 0
    tables, _, pasted = capsys.readouterr().out.partition("# The last weights")
    loss = logged((folder / "log").read_text())[-1]["valid_nll_loss/junk"]
    assert re.search(
        rf"nll_loss, on valid\nupdate +10 +20 +30\n.*\njunk .* {loss}0*\n", tables
    )
    assert "share, in training" in tables
    weights = yaml.safe_load(pasted.partition("\n")[2])["corpora"]["all"]["corpora"]
    assert weights["junk"]["weight"] == pytest.approx(
        last_weights(folder)["all/junk"], rel=0.01
    )
    assert (tmp_path / "run.png").stat().st_size > 10_000


def test_the_preview_shows_each_stage(flags):
    recipe = re.search(r"--recipe (\S+)", flags)[1]
    with open(f"{recipe}.stages", "w") as file:
        file.write(
            "train: {schedule_by: updates, corpora: {"
            "good: {binarized: good, weight: 1},"
            " junk: {binarized: junk, weight: {0: 3, 4000: 0}}}}"
        )
    output = run(
        f"fairseq-ext preview {flags} --recipe {recipe}.stages --plot {recipe}.png"
    )
    assert re.search(
        r"from update 0: 600 rows.*\n.*\ngood +150 .*\njunk +450 (.*\n)+"
        r"train, from update 4,000: 600 rows.*\n.*\ngood +600 ",
        output,
    )
