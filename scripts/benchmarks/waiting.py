"""How long the trainer waits for data with a steered mix, beside an unsteered one.

This is rank 0 of 8, with no model. So the iterator counts the updates itself, and the
time of ``adapt``'s probes, which follows the model, is left out.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from . import setups

ROWS, RANKS, EVERY, RUNS = 20_000_000, 8, 200, 3
_ROWS_IN_A_BATCH = 140  # About so many of the generated pairs fit.


class Waits(NamedTuple):
    """Seconds."""

    first_update: float
    epoch_end: float
    #: One for each change of the weights in the first epoch.
    steps: list[float]


def _task(folders: list[Path], rows: int, every: int, kind: str) -> Any:
    """Load a mix with weights 1, 2 and 3. A schedule makes the 1 a 2 and back."""
    nodes: dict[str, dict[str, Any]] = {
        str(n): {"binarized": str(f), "weight": n + 1} for n, f in enumerate(folders)
    }
    mix: dict[str, Any] = {"corpora": nodes}
    if kind == "schedule":
        stages = 2 + 2 * rows // (_ROWS_IN_A_BATCH * RANKS * every)  # For two epochs.
        nodes["0"]["weight"] = {n * every: 1 + n % 2 for n in range(stages)}
        mix["schedule_by"] = "updates"
    elif kind == "adapt":
        mix["adapt"] = {"toward": "valid", "every": every}
    valid = {"binarized": str(folders[0]), "split": "train", "slice": {"stop": 1000}}
    recipe = folders[0] / f"{kind}.yaml"
    recipe.write_text(yaml.safe_dump({"train": mix, "valid": valid}, sort_keys=False))
    return setups.task_of(folders[0], "--task", "ext_translation", "--recipe", recipe)


def _begin(task: Any, epoch: int) -> Any:
    """Do what the trainer does, up to an epoch's first batch."""
    if epoch == 1:
        task.load_dataset("train")
    iterator = task.get_batch_iterator(
        task.dataset("train"),
        max_tokens=setups.MAX_TOKENS,
        max_positions=(1024, 1024),
        ignore_invalid_inputs=True,
        required_batch_size_multiple=8,
        num_shards=RANKS,
        epoch=epoch,
    )
    _ = iterator.first_batch
    steps = iterator.next_epoch_itr()
    next(steps)
    return steps


def _waits(folders: list[Path], rows: int, every: int, kind: str) -> Waits:
    firsts, ends, at_steps = [], [], []
    for _ in range(RUNS):
        task = _task(folders, rows, every, kind)
        seconds, steps = setups.timed(partial(_begin, task, 1))
        firsts.append(seconds)
        while steps.has_next():
            is_step = steps.n % every == 0
            seconds, _ = setups.timed(partial(next, steps))
            if is_step:
                at_steps.append(seconds)
        # A steered epoch logs its account with its last batch, so that counts too.
        ends.append(seconds + setups.timed(partial(_begin, task, 2))[0])
    return Waits(statistics.median(firsts), statistics.median(ends), at_steps)


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    rows = int(ROWS * scale)
    every = max(2, int(EVERY * min(1, 10 * scale)))
    folders = setups.corpora(folder, 3, rows, tokens=False)
    plain = _waits(folders, rows, every, "unsteered")
    for kind, name in ("schedule", "a step"), ("adapt", "adapt"):
        own = _waits(folders, rows, every, kind)
        work = f"{rows:,} pairs, {name} every {every} updates"
        for what, before, now in (
            ("to the first update", plain.first_update, own.first_update),
            ("at an epoch's end", plain.epoch_end, own.epoch_end),
        ):
            yield (
                f"{work}: wait {what} (in place of stock: unsteered)",
                f"{before:.2f} s",
                f"{now:.2f} s",
                f"{now / before:.2f} times as long",
            )
        wait = statistics.median(own.steps)
        yield (
            f"{work}: wait at a new round (in place of stock: unsteered first update)",
            f"{plain.first_update:.2f} s",
            f"{wait:.3f} s",
            f"{wait / plain.first_update:.1%}; at most {max(own.steps):.3f} s",
        )
