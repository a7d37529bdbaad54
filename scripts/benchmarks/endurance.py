"""Many epochs with workers: nothing may grow."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from . import setups

EPOCHS = 200


def _state(earlier: list[psutil.Process]) -> str:
    """Describe this process and its children, apart from the ``earlier`` ones."""
    gc.collect()
    workers = [child for child in psutil.Process().children() if child not in earlier]
    processes = [psutil.Process(), *workers]
    memory = sum(process.memory_full_info().uss for process in processes)
    files = sum(process.num_fds() for process in processes)
    return f"{memory / 1e6:.0f} MB, {len(processes)} processes, {files} files"


def _states(task: Any, marks: list[int], earlier: list[psutil.Process]) -> list[str]:
    found = []
    for epoch in range(1, marks[-1] + 1):
        iterator = task.get_batch_iterator(
            task.dataset("train"),
            max_tokens=setups.MAX_TOKENS,
            num_workers=2,
            epoch=epoch,
        )
        for _ in iterator.next_epoch_itr():
            pass
        if epoch in marks:
            found.append(_state(earlier))
    return found


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    folders, last = setups.corpora(folder, 3, 6000), max(4, int(EPOCHS * scale))
    marks = [max(1, last // 10), last // 2, last]
    noisy = {"ratio": 1.5, "map": [{"word_dropout": 0.1}]}
    earlier = psutil.Process().children()
    theirs = _states(setups.stock(folders), marks, earlier)
    gc.collect()  # Ends stock's workers.
    own = _states(setups.ours(folders, noisy), marks, earlier)
    for epoch, *states in zip(marks, theirs, own, strict=True):
        yield f"After {epoch} epochs with 2 workers", states[0], states[1], ""
