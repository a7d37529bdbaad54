"""Runs that release c9f6163 stopped mid-epoch must go on with the same batches.

The folder of that name holds their corpora and recipes, and in positions.json what the
release saved and the batches that it went on to give. Never edit any of them to pass.
"""

import json
import shutil
from pathlib import Path

import pytest

from fairseq_ext.samples.trees import digest
from support.corpora import iterator, set_up

RELEASE = Path(__file__).parent / "c9f6163"
RUNS = {
    "pairs": "--task ext_translation -s de -t en",
    "lines": "--task ext_language_modeling --tokens-per-sample 16 --arch lstm_lm",
    "stream": "--task ext_translation -s de -t en",
}


def start(folder, run):
    task = set_up(f"{folder} --recipe {folder / run}.yaml {RUNS[run]}")
    return iterator(task, max_tokens=64, epoch=2, num_shards=2, shard_id=1)


def epoch_digest(epochs):
    """torch orders a batch's ties as it likes, so they are put in order here."""
    return digest(
        column[batch["id"].argsort()]
        for batch in filter(None, epochs.next_epoch_itr())
        for column in (
            *(batch[key] for key in ("id", "target", "corpus")),
            batch["net_input"]["src_tokens"],
        )
    )


@pytest.mark.parametrize("run", RUNS)
def test_a_released_run_resumes_to_the_same_batches(
    run, tmp_path, monkeypatch, request
):
    folder = Path(shutil.copytree(RELEASE, tmp_path / "run"))
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(folder / "cache"))
    stored = json.loads((folder / "positions.json").read_text())[run]
    if run == "pairs":  # Some of its rows with noise are used twice in an epoch.
        with pytest.raises(ValueError, match="(?s)new noise.*--restart-epoch"):
            start(folder, run).load_state_dict(stored["state"])
        request.getfixturevalue("uses_alike")
    epochs = start(folder, run)
    epochs.load_state_dict(stored["state"])
    assert [epoch_digest(epochs), epoch_digest(epochs)] == stored["batches"]
