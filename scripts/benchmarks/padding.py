"""How much of a batch is real tokens."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from . import real, setups


def _real_share(dest: Path, name: str) -> float:
    task = setups.task_of(dest, "--task", name)
    task.load_dataset("train")
    sides = [
        s
        for b in setups.plan(task)
        for s in (b["net_input"]["src_tokens"], b["target"])
    ]
    return sum(int(side.ne(1).sum()) for side in sides) / sum(s.numel() for s in sides)


def run(folder: Path, scale: float, data: Path) -> Iterator[setups.Row]:
    for corpus in ("multi30k", "tatoeba"):
        dest = real.binarize(folder, data, [corpus], None)
        theirs, own = (_real_share(dest, t) for t in ("translation", "ext_translation"))
        yield (
            f"Real tokens in a batch, {corpus} by words",
            f"{theirs:.1%}",
            f"{own:.1%}",
            "",
        )
