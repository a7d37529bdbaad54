"""Real runs of wav2vec and CTC: handing a model on, resuming and steering."""

import subprocess
import sys

import pytest

from support.commands import logged, rows_of, same_weights, train
from support.corpora import write_recipe
from support.labelled_speech import CTC, write_clips, write_folder
from support.speech import WAV2VEC

pytestmark = pytest.mark.slow

MIX = """
train:
  weight_by: tokens
  corpora: {a: {task: a, weight: 60}, f: {task: f, weight: 40}}
valid: {corpora: {a: {task: a}, f: {task: f}}}
"""
STEERED = """
train:
  schedule_by: updates
  weight_by: tokens
  corpora: {a: {task: a, weight: {0: 1, 4: 0}}, f: {task: f, weight: 1}}
valid: {corpora: {a: {task: a}, f: {task: f}}}
"""
STOCK_TRAINING = """
import sys
from fairseq_cli.train import cli_main
cli_main()
assert "fairseq_ext" not in sys.modules
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two corpora, and a wav2vec model that our task pretrained on their mix."""
    folder = tmp_path_factory.mktemp("speech")
    write_folder(folder / "a", 20)
    write_folder(folder / "f", 9)
    for name, rows in ("a", 3), ("f", 2):  # Padding would change a clip's loss.
        write_clips(folder / name, [2000] * rows, split="valid")
    train(
        f"{folder}/a --task ext_audio_pretraining {WAV2VEC} --max-update 1 "
        f"--recipe {write_recipe(folder, MIX)} --disable-validation",
        folder / "pretrained",
    )
    return folder


def ctc(folder, task="ext_audio_finetuning"):
    return (
        f"{folder}/a --task {task} {CTC} --max-tokens 12000 "
        f"--w2v-path {folder}/pretrained/checkpoint_last.pt"
    )


def test_our_pretrained_model_is_fine_tuned_without_the_plugin(folder, tmp_path):
    flags = f"{ctc(folder, 'audio_finetuning')} --optimizer adam --cpu --max-update 1"
    # On fairseq main, a stock task drops an odd last batch: here, the only one.
    flags += " --required-batch-size-multiple 1"
    command = [sys.executable, "-c", STOCK_TRAINING, *flags.split(), "--num-workers=0"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "checkpoints/checkpoint_last.pt").exists()


def test_a_killed_ctc_run_resumes_to_the_same_batches(folder, tmp_path):
    line = (
        f"{ctc(folder)} --recipe {write_recipe(folder, MIX)} --max-epoch 2 "
        "--save-interval-updates 3 --disable-validation"
    )
    whole = train(line, tmp_path / "whole")
    first = train(line, tmp_path / "cut", kill_after=4)
    rest = train(line, tmp_path / "cut")
    assert rest[0]["epoch"] == 1 and rows_of(whole, 2)
    assert first[:3] + rest == whole
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.fixture(scope="module")
def steered(folder):
    """The batches and the log of a run with mixed batches, and of one without."""
    runs = {}
    for name, flag in ("mixed", "--sentence-avg"), ("apart", "--one-corpus-batches"):
        batches = train(
            f"{ctc(folder)} --recipe {write_recipe(folder, STEERED)} {flag} --lr 0 "
            "--corpus-metrics --max-update 7 --log-interval 1",
            folder / name,
        )
        runs[name] = batches, (folder / name / "log").read_text()
    return runs


@pytest.mark.parametrize("name", ["mixed", "apart"])
def test_ctc_losses_by_corpus_add_up_to_fairseqs(steered, name):
    batches, log = steered[name]
    steps = logged(log, "train_inner")
    valid = {k.removeprefix("valid_"): v for k, v in logged(log)[-1].items()}
    for stats in (*steps, valid):
        shares = {corpus: float(stats[f"share/{corpus}"]) for corpus in "af"}
        parts = (n * float(stats[f"nll_loss/{c}"]) for c, n in shares.items() if n)
        whole = float(stats.get("nll_loss", stats["loss"]))
        assert sum(parts) == pytest.approx(whole, abs=5e-3)
    for batch, stats in zip(batches, steps, strict=True):
        letters = [row["corpus"] for row in batch["rows"] for _ in row["target"]]
        share = letters.count(0) / len(letters)
        assert float(stats["share/a"]) == pytest.approx(share, abs=1e-4)


def test_each_corpus_gets_its_own_ctc_loss(steered):
    mixed, apart = (
        [float(logged(log)[-1][f"valid_nll_loss/{corpus}"]) for corpus in "af"]
        for _, log in steered.values()
    )
    assert abs(mixed[0] - mixed[1]) > 0.1
    assert mixed == pytest.approx(apart, abs=2e-3)


@pytest.mark.parametrize(("name", "most"), [("mixed", 2), ("apart", 1)])
def test_audio_follows_a_schedule_by_updates(steered, name, most):
    corpora = [{row["corpus"] for row in batch["rows"]} for batch in steered[name][0]]
    assert set().union(*corpora[:4]) == {0, 1} and corpora[4:] == [{1}] * 3
    assert max(map(len, corpora)) == most
