"""Release 0.3.0's speech runs go on with the very same batches."""

import inspect
import json

import pytest
from fairseq.tasks import FairseqTask
from stored import speech_runs

STOCK_SORTS_BY_EPOCH = "seed + epoch" in inspect.getsource(
    FairseqTask.get_batch_iterator
)


@pytest.mark.parametrize("run", speech_runs.RUNS)
def test_a_position_resumes_to_the_same_batches(run, tmp_path, monkeypatch):
    if run == "ctc, no recipe" and STOCK_SORTS_BY_EPOCH:
        pytest.skip("the stored batches are in the stock order of fairseq 0.12.2")
    monkeypatch.chdir(tmp_path)
    speech_runs.write_data()
    stored = json.loads(speech_runs.POSITIONS.read_text())[run]
    assert stored["state"]["iterations_in_epoch"] == 2
    found, state = speech_runs.play(run, len(stored["following"]), stored["state"])
    assert found == stored["following"]
    assert state["epoch"] > 1
