"""From a checkpoint's data position to the next batch, early and late in a run.

The mix is the dearest to resume: by tokens and with word dropout, so each epoch's
quotas depend on the rows that it draws, and so on every epoch before it.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from . import setups

ROWS, EPOCH_SIZE, EARLY, LATE = 300_000, 20_000, 10, 1000


def _iterator(task: Any, epoch: int) -> Any:
    return task.get_batch_iterator(
        task.dataset("train"),
        max_tokens=setups.MAX_TOKENS,
        max_positions=(1024, 1024),
        ignore_invalid_inputs=True,
        epoch=epoch,
    )


def _resumed(task: Any, state: dict[str, Any]) -> Any:
    """Do what the trainer does."""
    iterator = _iterator(task, state["epoch"])
    _ = iterator.first_batch
    iterator.load_state_dict(state)
    return next(iterator.next_epoch_itr())


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    make = partial(
        setups.ours,
        setups.corpora(folder, 3, int(ROWS * scale)),
        {"map": [{"word_dropout": {"p": 0.1, "field": "target"}}]},
        weight_by="tokens",
        epoch_size=max(1000, int(EPOCH_SIZE * scale)),
    )
    late, seconds = max(2 * EARLY, int(LATE * scale)), []
    for epoch in EARLY, late:
        unbroken = _iterator(make(), epoch)
        steps = unbroken.next_epoch_itr()
        next(steps)
        state, expected = unbroken.state_dict(), next(steps)["target"]
        runs = [setups.timed(partial(_resumed, make(), state)) for _ in range(3)]
        if not all(batch["target"].equal(expected) for _, batch in runs):
            raise RuntimeError(f"epoch {epoch} resumed to another batch")
        seconds.append(statistics.median(taken for taken, _ in runs))
    yield (
        f"Resume in epoch {late:,} (in place of stock: in epoch {EARLY})",
        *(f"{taken:.3f} s" for taken in seconds),
        f"{seconds[1] / seconds[0]:.2f} times as long",
    )
