"""Fetching and collating an epoch, through the epoch iterator."""

from __future__ import annotations

import gc
import itertools
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fairseq import data

import fairseq_ext

from . import setups

ROWS = 300_000
# Stock is timed on this many of its shuffled batches, and on more where it has to start
# a worker; we, on whole epochs.
STOCK_BATCHES = 60
EDITS = [
    {"truncate": {"field": "source", "max_length": 100}},
    {"prepend": {"token": "<tag>"}},
    {"append": {"token": "<tag>", "after_eos": True}},
]
NOISE = [{"word_shuffle": {}}, {"word_dropout": 0.1}, {"prepend": "<tag>"}]


def _stock_edits(column: Any) -> Any:
    tag = setups.WORDS - 1
    column = data.TruncateDataset(column, 100)
    return data.AppendTokenDataset(data.PrependTokenDataset(column, tag), tag)


def _of_stock_pairs(folders: list[Path], concatenate: Any) -> Any:
    task = setups.stock(folders)
    members = [setups.pairs(task, [folder]) for folder in folders]
    task.datasets["train"] = concatenate(members)
    return task


def rows_per_second(task: Any, batches: int | None = None, **arguments: Any) -> float:
    gc.collect()  # Ending an abandoned iterator's workers takes stock five seconds.
    steps = itertools.islice(setups.plan(task, **arguments), batches)
    seconds, rows = setups.timed(lambda: sum(batch["nsentences"] for batch in steps))
    return rows / seconds


def compared_in_turns(
    turns: int, work: str, stock: Any, ours: Any, **arguments: Any
) -> setups.Row:
    batches = STOCK_BATCHES * (4 if arguments.get("num_workers") else 1)
    # In turns, so that a change in the machine's speed falls on both.
    runs = [
        (
            rows_per_second(stock, batches, **arguments),
            rows_per_second(ours, **arguments),
        )
        for _ in range(turns)
    ]
    slow, fast = map(statistics.median, zip(*runs, strict=True))
    return work, f"{slow:,.0f} rows/s", f"{fast:,.0f} rows/s", f"{fast / slow:.1f}x"


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    compared = partial(compared_in_turns, 3 if scale >= 0.01 else 1)
    for count in setups.counts(scale):
        folders = setups.corpora(folder, count, int(ROWS * scale))
        plain, edited = setups.stock(folders), setups.stock(folders, _stock_edits)
        work = f"Fetch and collate, {count} corpora"
        ours = setups.ours(folders)
        yield compared(work, plain, ours)
        yield compared(
            f"{work}, 3 maps on each", edited, setups.ours(folders, {"map": EDITS})
        )
        yield compared(
            f"{work}, ratio 0.9", plain, setups.ours(folders, {"ratio": 0.9})
        )
        yield compared(
            f"{work}, word shuffle, dropout and a tag (stock: its 3 maps)",
            edited,
            setups.ours(folders, {"map": NOISE}),
        )
        yield compared(f"{work}, 1 worker", plain, ours, num_workers=1)
        own_task = setups.stock(folders)
        own_task.datasets = ours.datasets
        yield compared(f"{work}, our dataset in fairseq's iterator", plain, own_task)
        yield compared(
            f"{work}, ConcatDataset of LanguagePairDatasets in fairseq's iterator",
            _of_stock_pairs(folders, data.ConcatDataset),
            _of_stock_pairs(folders, fairseq_ext.ConcatDataset),
        )
