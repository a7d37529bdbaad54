"""Write what a release stores for the runs of runs.py, and its interface.

Run it from tests/ with that release's Python, on a folder that has only the recipes,
corpora and dictionaries. Checkpoints and the cache hold the folder's path, so choose a
neutral one, and then move it here under the name of the release's commit:

    RELEASE/.venv/bin/python -m stored.record /tmp/release
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from fairseq.tasks import TASK_REGISTRY
from fairseq_cli import train
from stored import interface, runs

from support.corpora import config

_FOLLOWING = 20


def _position(run, state):
    """Return a position, with the batches that follow it on two ranks and on one."""
    following = {n: runs.play(run, _FOLLOWING, n, state)[0] for n in (2, 1)}
    return {"run": run, "state": state, "following": following}


def _positions():
    found = {}
    for name in runs.RUNS:
        for steps in range(11, 20):  # The first stop from here on that is mid-epoch.
            opening, state = runs.play(name, steps, 2)
            if state["iterations_in_epoch"]:
                break
        found[name] = {**_position(name, state), "opening": opening}
    # A resume on other ranks puts the rest of the round back, as rows that are owed.
    _, state = runs.play("steered", 1, 3, found["steered"]["state"])
    found["steered, with rows owed"] = _position("steered", state)
    state = torch.load("pieces/checkpoint_last.pt", weights_only=False)["extra_state"]
    found["adapt, after a decision"] = _position("adapt", state["train_iterator"])
    return found


def _write_json(name, value):
    sections = (
        f"{json.dumps(section)}: {{\n"
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        + "\n}"
        for section, items in value.items()
    )
    Path(name).write_text("{" + ",\n".join(sections) + "}\n")


def main(folder):
    os.chdir(folder)
    os.environ["FAIRSEQ_EXT_CACHE"] = str(Path("cache").absolute())
    train.main(config(f"{runs.TRAINING} --max-update 8"))
    Path("pieces/checkpoint_best.pt").unlink()
    torch.save(_positions(), "positions.pt")
    checkpoint = {
        "training": runs.resume_training(),
        "encoded": runs.encode_with_checkpoint(),
    }
    _write_json(
        "results.json", {"checkpoint": checkpoint, "loader": runs.loader_batches()}
    )
    tasks = [name for name in TASK_REGISTRY if name.startswith("ext_")]
    commands = {name: interface.command_flags(name) for name in interface.commands()}
    _write_json(
        "interface.json",
        {
            "names": interface.names(),
            "tasks": {name: interface.task_options(name) for name in tasks},
            "commands": {"": interface.command_flags(), **commands},
        },
    )
    shutil.rmtree("cache")


if __name__ == "__main__":
    main(sys.argv[1])
