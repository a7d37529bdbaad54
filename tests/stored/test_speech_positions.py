"""Release 0.3.0's speech runs go on with the very same batches."""

import json

import pytest
from stored import speech_runs

from support.versions import skip_on_git_main


@pytest.mark.parametrize("run", speech_runs.RUNS)
def test_a_position_resumes_to_the_same_batches(run, tmp_path, monkeypatch):
    if run == "ctc, no recipe":
        skip_on_git_main("the stock order of batches is another")
    monkeypatch.chdir(tmp_path)
    speech_runs.write_data()
    stored = json.loads(speech_runs.POSITIONS.read_text())[run]
    assert stored["state"]["iterations_in_epoch"] == 2
    found, state = speech_runs.play(run, len(stored["following"]), stored["state"])
    assert found == stored["following"]
    assert state["epoch"] > 1
