"""Release 0.3.0's runs go on with the same rows in the same batches, newly masked."""

import json
import shutil
from pathlib import Path

import pytest
from stored import pretraining_runs

from support.versions import skip_on_git_main

FOLDER = Path(__file__).parent / "499c863_pretraining"


@pytest.mark.parametrize("run", pretraining_runs.RUNS)
def test_a_position_resumes_to_the_same_rows(run, tmp_path, monkeypatch):
    if run in ("denoising", "denoising, shortened"):
        skip_on_git_main("denoising has other defaults than the stored runs had")
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "run"))
    stored = json.loads(Path("positions.json").read_text())[run]
    assert stored["state"]["iterations_in_epoch"] == 3
    found, state = pretraining_runs.play(run, len(stored["following"]), stored["state"])
    assert found == stored["following"]
    assert state["epoch"] > 1
