"""What release 4bdfb90 (0.2.0) stored must give the same batches.

record.py made the folder of that name by running the release. Never edit it to pass.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from stored import runs

RELEASE = Path(__file__).parent / "4bdfb90"
POSITIONS = torch.load(RELEASE / "positions.pt", weights_only=True)
RESULTS = json.loads((RELEASE / "results.json").read_text())


@pytest.fixture
def copy(tmp_path, monkeypatch):
    folder = Path(shutil.copytree(RELEASE, tmp_path / "run"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(folder / "cache"))
    return folder


@pytest.mark.parametrize("ranks", [2, 1])
@pytest.mark.parametrize("name", POSITIONS)
def test_a_position_resumes_to_the_same_batches(name, ranks, copy):
    stored = POSITIONS[name]
    expected = stored["following"][ranks]
    found, _ = runs.play(stored["run"], len(expected), ranks, stored["state"])
    assert found == expected


@pytest.mark.parametrize("run", runs.RUNS)
def test_a_new_run_gives_the_same_batches(run, copy):
    stored = POSITIONS[run]
    expected = stored["opening"] + stored["following"][2]
    assert runs.play(run, len(expected), 2)[0] == expected


def test_the_loader_gives_the_same_batches(copy):
    assert runs.loader_batches() == RESULTS["loader"]


@pytest.mark.slow
def test_the_trainer_resumes_the_checkpoint_in_mid_round(copy):
    assert runs.resume_training() == RESULTS["checkpoint"]["training"]


@pytest.mark.slow
def test_the_card_gives_the_tokenizer_and_the_tags(copy):
    (copy / "pieces/spm.model").unlink()
    (copy / "adapt.yaml").unlink()
    assert runs.encode_with_checkpoint() == RESULTS["checkpoint"]["encoded"]


@pytest.mark.slow
def test_the_card_refuses_another_dictionary(copy):
    for path in copy.glob("pieces/dict.*.txt"):
        first, second, *rest = path.read_text("utf-8").splitlines(keepends=True)
        path.write_text("".join([second, first, *rest]), "utf-8")
    with pytest.raises(ValueError, match="line 1: the checkpoint was trained with"):
        runs.encode_with_checkpoint()
