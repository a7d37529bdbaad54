"""A user's Python functions as a map and as a filter, beside stock's ways."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from fairseq import data

from . import feeding, setups

ROWS = 300_000
#: A loop over stock's dataset is timed on this share of the rows.
LOOPED = 0.1


def _first_hundred(tokens: torch.Tensor) -> torch.Tensor:
    return tokens[:100]


class _Mapped(data.BaseWrapperDataset):
    def __getitem__(self, index: int) -> torch.Tensor:
        return _first_hundred(self.dataset[index])


def _scans(stock: Any, ours: Any, ratio: float) -> tuple[float, float]:
    """Return the rows a second of a loop and of a filter. A new ratio is not cached."""

    def is_balanced(sample: dict[str, Any]) -> bool:
        return len(sample["source"]) < ratio * len(sample["target"])

    rows = range(int(len(stock) * LOOPED))
    looped, _ = setups.timed(lambda: [n for n in rows if is_balanced(stock[n])])
    filtered, _ = setups.timed(lambda: ours.filter(is_balanced))
    return len(rows) / looped, len(ours) / filtered


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    folders, turns = (
        setups.corpora(folder, 3, int(ROWS * scale)),
        3 if scale >= 0.01 else 1,
    )
    task = setups.ours(folders)
    ours, stock = task.dataset("train"), setups.pairs(task, folders)
    task.datasets["train"] = ours.map(_first_hundred, "source", lengths="at_most")
    wrapped = setups.stock(folders, _Mapped)
    yield feeding.compared_in_turns(turns, "Feed with a Python map", wrapped, task)
    runs = [_scans(stock, ours, 1.2 + turn / 100) for turn in range(turns)]
    slow, fast = map(statistics.median, zip(*runs, strict=True))
    work = "Scan with a Python filter"
    yield work, f"{slow:,.0f} rows/s", f"{fast:,.0f} rows/s", f"{fast / slow:.1f}x"
