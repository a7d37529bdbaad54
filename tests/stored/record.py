"""Write what a release stores for the runs of runs.py, and its interface.

Run it from tests/ with that release's Python, on a folder that has only the recipes,
corpora and dictionaries, and name the release's checkout, whose manual is read.
Checkpoints hold the folder's path, so choose a neutral one, and then move it here under
the name of the release's commit:

    RELEASE/.venv/bin/python -m stored.record /tmp/release RELEASE
"""

import itertools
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
    for name in (name for name in runs.RUNS if Path(f"{name}.yaml").exists()):
        for steps in itertools.count(1):  # The first stop well inside the second epoch.
            opening, state = runs.play(name, steps, 2)
            if state["epoch"] > 1 and state["iterations_in_epoch"] > 1:
                break
        found[name] = {**_position(name, state), "opening": opening}
    # A resume on other ranks puts the rest of the round back, as rows that are owed.
    _, state = runs.play("steered", 1, 3, found["steered"]["state"])
    found["steered, with rows owed"] = _position("steered", state)
    state = torch.load("pieces/checkpoint_last.pt", weights_only=False)["extra_state"]
    found["adapt, after a decision"] = _position("adapt", state["train_iterator"])
    return found


def _loader_position(name):
    opening, state = runs.play_loader(name, 11, 2)
    following = {n: runs.play_loader(name, _FOLLOWING, n, state)[0] for n in (2, 1)}
    return {"opening": opening, "state": state, "following": following}


def _interface(checkout):
    """Return the names and flags that the release's manual shows."""
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    manual = "\n".join(page.read_text("utf-8") for page in pages)

    def shown(flags):
        return [
            flag
            for flag in flags
            if interface.is_shown(flag.split()[0].removeprefix("task."), manual)
        ]

    tasks = [name for name in TASK_REGISTRY if name.startswith("ext_")]
    return {
        "names": interface.names(manual),
        "tasks": {name: shown(interface.task_options(name)) for name in tasks},
        "commands": {
            name: shown(interface.command_flags(*name.split()))
            for name in ["", *interface.commands()]
        },
    }


def _write_json(name, value):
    sections = (
        f"{json.dumps(section)}: {{\n"
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        + "\n}"
        for section, items in value.items()
    )
    Path(name).write_text("{" + ",\n".join(sections) + "}\n")


def main(folder, checkout):
    _write_json(f"{folder}/interface.json", _interface(Path(checkout)))
    os.chdir(folder)
    os.environ["FAIRSEQ_EXT_CACHE"] = str(Path("cache").absolute())
    train.main(config(f"{runs.TRAINING} --max-update 8"))
    Path("pieces/checkpoint_best.pt").unlink()
    torch.save(_positions(), "positions.pt")
    torch.save({name: _loader_position(name) for name in runs.LOADERS}, "loaders.pt")
    checkpoint = {
        "training": runs.resume_training(),
        "encoded": runs.encode_with_checkpoint(),
    }
    _write_json("results.json", {"checkpoint": checkpoint})
    shutil.rmtree("cache")


if __name__ == "__main__":
    main(*sys.argv[1:])
