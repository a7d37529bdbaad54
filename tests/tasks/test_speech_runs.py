"""Real runs of wav2vec and CTC: handing a model on, and resuming."""

import subprocess
import sys

import pytest

from support.commands import rows_of, same_weights, train
from support.corpora import write_recipe
from support.labelled_speech import CTC, write_folder
from support.speech import WAV2VEC

pytestmark = pytest.mark.slow

MIX = """
train:
  weight_by: tokens
  corpora: {a: {task: a, weight: 60}, f: {task: f, weight: 40}}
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
