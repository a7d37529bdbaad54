"""Positions of release 0.2.0, whose cleaning kept rows that it should not.

That release made the folder `cleaned_by_0_2_0`, by running this file as a script. Never
edit it to pass.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from support.corpora import iterator
from support.raw import TRANSLATION, RawFolder

STORED = Path(__file__).parent / "cleaned_by_0_2_0"
LM = "--task ext_language_modeling --arch lstm_lm --sample-break-mode eos"
FILLER = "".join(f"w{n}\n" for n in range(20))
FILES = {
    "a.de": f"Tür\n{FILLER}",
    "a.en": f"door\n{FILLER}",
    "b.de": f"Tu\N{COMBINING DIAERESIS}r\n{FILLER}",
    "b.en": f"gate\n{FILLER}",
    "v.de": "Tür\n",
    "v.en": "door\n",
    "d.jsonl": "".join(
        json.dumps({"source": text}) + "\n" for text in ["x\ndoor", *FILLER.split()]
    ),
}
BOTH_WAYS = "corpora: {x: {text: a}, y: {text: a, pair: en-de, slice: {start: %d}}}"
#: Each run's training and validation splits, its task, and the rows that it now has.
RUNS = {
    "directions": (f"filter: {{not_in: valid}}, {BOTH_WAYS % 0}", "v", TRANSLATION, 40),
    "unique": (f"filter: {{unique: true}}, {BOTH_WAYS % 0}", "v", TRANSLATION, 42),
    "form": ("filter: {not_in: valid}, text: b", "v", TRANSLATION, 20),
    "documents": ("filter: {not_in: valid}, records: d.jsonl", "v.en", LM, 20),
    "unchanged": (f"filter: {{not_in: valid}}, {BOTH_WAYS % 1}", "v", TRANSLATION, 40),
}


def start(folder, run, flags=""):
    train, valid, task, _ = RUNS[run]
    recipe = f"train: {{{train}}}\nvalid: {{text: {valid}}}"
    raw = RawFolder(folder).write(FILES)
    return iterator(raw.task(recipe, f"{task} {flags}"), max_tokens=16)


def rows_of(batches):
    return [sorted(batch["id"].tolist()) for batch in batches]


@pytest.fixture
def stored():
    return json.loads((STORED / "positions.json").read_text())


@pytest.mark.parametrize("run", ["directions", "unique", "form", "documents"])
def test_a_corrected_run_stops_and_can_restart_its_epoch(stored, tmp_path, run):
    state, right = stored[run]["state"], RUNS[run][-1]
    assert stored[run]["rows"] != right
    with pytest.raises(ValueError, match=r"(?s)0\.2\.0.*by language.*--restart-epoch"):
        start(tmp_path, run).load_state_dict(state)
    epochs = start(tmp_path, run, "--restart-epoch")
    epochs.load_state_dict(state)
    assert sum(map(len, rows_of(epochs.next_epoch_itr()))) == right


def test_a_run_whose_rows_are_the_same_goes_on(stored, tmp_path):
    epochs = start(tmp_path, "unchanged")
    epochs.load_state_dict(stored["unchanged"]["state"])
    assert rows_of(epochs.next_epoch_itr()) == stored["unchanged"]["rest"]


def record(folder):
    os.environ["FAIRSEQ_EXT_CACHE"], found = str(folder / "cache"), {}
    for run in RUNS:
        epochs = start(folder, run)
        batches = epochs.next_epoch_itr()
        first, state = next(batches), epochs.state_dict()
        rest = rows_of(batches)
        rows = len(first["id"]) + sum(map(len, rest))
        found[run] = {"state": state, "rest": rest, "rows": rows}
    (STORED / "positions.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
