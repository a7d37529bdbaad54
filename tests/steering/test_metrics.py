"""The loss by corpus under each criterion, and the report's reading of a log."""

import pytest
import torch
from fairseq import tasks
from fairseq.logging import metrics

from fairseq_ext.cli import report
from fairseq_ext.preview.history import History
from support.commands import ROBERTA, TRANSFORMER
from support.corpora import config, iterator, make_dictionary, write_lines, write_recipe

PAIRS = "{a: {binarized: a}, b: {binarized: b}}"
LINES = "{a: {binarized: x}, b: {binarized: y}}"
TABLES = "{a: {records: a.csv, %s}, b: {records: b.csv, %s}}" % (
    ("fields: {input0: t, label: y}",) * 2
)
LM = (
    "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 16 "
    "--decoder-input-dim 16 --decoder-output-dim 16 --decoder-ffn-embed-dim 16 "
    "--decoder-attention-heads 2"
)
CLASSIFIER = (
    f"x --task ext_sentence_prediction --criterion sentence_prediction {ROBERTA}"
)
CASES = {
    "cross-entropy": (PAIRS, f"a --task ext_translation {TRANSFORMER} --sentence-avg"),
    "smoothed": (
        PAIRS,
        f"a --task ext_translation {TRANSFORMER} --label-smoothing 0.1 "
        "--criterion label_smoothed_cross_entropy --ignore-prefix-size 1",
    ),
    "language model": (
        LINES,
        f"x --task ext_language_modeling {LM} --tokens-per-sample 16",
    ),
    "masked": (
        LINES,
        f"x --task ext_masked_lm --criterion masked_lm {ROBERTA} "
        "--tokens-per-sample 32",
    ),
    "classes": (TABLES, f"{CLASSIFIER} --num-classes 2"),
    "regression": (TABLES, f"{CLASSIFIER} --num-classes 1 --regression-target"),
}
ADAPTIVE = (
    f"x --task ext_language_modeling {LM} --tokens-per-sample 16 "
    "--criterion adaptive_loss --adaptive-softmax-cutoff 20 --ddp-backend legacy_ddp"
)


def validated(folder, corpora, line):
    """Return the metrics of validating an untrained model on a mix, or one corpus."""
    for seed, name in enumerate("xy"):
        write_lines(folder / name, 30, seed)
        rows = [f"{'w1 ' * (1 + n % 4 + seed)}w{n},{n % 2}" for n in range(20)]
        (folder / f"{'ab'[seed]}.csv").write_text("\n".join(["t,y", *rows]))
    make_dictionary().save(str(folder / "x/dict.txt"))
    recipe = write_recipe(
        folder, f"train: {{corpora: {corpora}}}\nvalid: {{corpora: {corpora}}}"
    )
    cfg = config(f"{folder}/{line} --recipe {recipe} --corpus-metrics")
    task = tasks.setup_task(cfg.task)
    torch.manual_seed(0)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    with metrics.aggregate(new_root=True) as meters:
        for batch in iterator(task, "valid").next_epoch_itr(shuffle=False):
            task.reduce_metrics(
                [task.valid_step(batch, model, criterion)[2]], criterion
            )
    return meters.get_smoothed_values()


def assert_adds_up(stats):
    total = sum(stats[f"share/{name}"] * stats[f"nll_loss/{name}"] for name in "ab")
    assert total == pytest.approx(stats.get("nll_loss", stats["loss"]), abs=2e-3)
    mean = (stats["nll_loss/a"] + stats["nll_loss/b"]) / 2
    assert stats["mean_nll_loss"] == pytest.approx(mean, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_mixed_batches_give_the_losses_of_batches_kept_apart(folder, case):
    corpora, line = CASES[case]
    mixed = validated(folder, corpora, line)
    apart = validated(folder, corpora, f"{line} --one-corpus-batches")
    assert_adds_up(mixed)
    assert mixed["nll_loss/a"] != mixed["nll_loss/b"]
    for key in ("nll_loss/a", "nll_loss/b", "share/a"):
        assert mixed[key] == pytest.approx(apart[key], abs=2e-3)


@pytest.mark.slow
def test_another_criterion_needs_batches_of_one_corpus(folder):
    with pytest.raises(ValueError, match="AdaptiveLoss. Add --one-corpus-batches"):
        validated(folder, LINES, ADAPTIVE)
    assert_adds_up(validated(folder, LINES, f"{ADAPTIVE} --one-corpus-batches"))


def test_a_resumed_run_replaces_what_came_after_its_checkpoint():
    line = '| INFO | train_inner | {{"num_updates": "{}", "share/x": "{}"}}'.format
    cut = line(50, 0.9)[:-9]
    history = History.of(
        [line(10, 0.1), line(20, 0.2), line(30, 0.3), cut, line(20, 0.5)]
    )
    assert history.splits == {"training": {"share": {"x": {10: 0.1, 20: 0.5}}}}


def test_a_log_without_figures_says_which_flags_give_them(tmp_path):
    (tmp_path / "log").write_text("epoch 001: 100 / 200 loss=5.0, num_updates=100\n")
    with pytest.raises(ValueError, match="--corpus-metrics and --log-format json"):
        report.main([str(tmp_path / "log")])
