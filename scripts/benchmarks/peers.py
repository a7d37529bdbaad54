"""Other libraries' mixes, where installed: three corpora, padded in batches of 160.

Neither buckets by length, so all three get fixed-size batches and the same weights.
"""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import fairseq_ext as fx

from . import setups

BATCH, WEIGHTS = 160, [0.5, 0.3, 0.2]
SIDES = {"source": "de", "target": "en"}


def _padded(rows: Iterable[Any]) -> np.ndarray:
    rows = list(rows)
    matrix = np.ones((len(rows), max(map(len, rows))), np.int64)
    for line, row in zip(matrix, rows, strict=True):
        line[: len(row)] = row
    return matrix


def _columns(folder: Path) -> dict[str, list[np.ndarray]]:
    return {
        side: [
            row.numpy() for row in fx.BinarizedDataset(folder / f"train.de-en.{lang}")
        ]
        for side, lang in SIDES.items()
    }


def _hugging_face(corpora: list[dict[str, Any]]) -> Iterator[Any]:
    import datasets

    members = [datasets.Dataset(pa.table(columns)) for columns in corpora]
    mix = datasets.interleave_datasets(members, WEIGHTS, seed=1).with_format("numpy")
    return ({side: _padded(b[side]) for side in SIDES} for b in mix.iter(BATCH))


def _grain(corpora: list[dict[str, Any]]) -> Iterator[Any]:
    import grain

    members = [
        grain.MapDataset.source(list(zip(*columns.values(), strict=True))).shuffle(1)
        for columns in corpora
    ]
    mix = grain.MapDataset.mix(members, WEIGHTS).batch(
        BATCH,
        batch_fn=lambda rows: dict(
            zip(SIDES, map(_padded, zip(*rows, strict=True)), strict=True)
        ),
    )
    return iter(
        mix.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    )


def _speed(batches: Iterable[Any]) -> float:
    some = itertools.islice(batches, 1000)
    seconds, rows = setups.timed(partial(sum, (len(b["target"]) for b in some)))
    return rows / seconds


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    folders = setups.corpora(folder, 3, int(300_000 * scale))
    members = [
        fx.ZipDataset(
            {s: fx.BinarizedDataset(f / f"train.de-en.{x}") for s, x in SIDES.items()}
        )
        for f in folders
    ]
    mix = fx.MixedDataset(members, WEIGHTS).collate(fn_kwargs={"pad_value": 1})
    corpora = [_columns(f) for f in folders]
    for module, name, make in (
        ("datasets", "Hugging Face interleave_datasets", _hugging_face),
        ("grain", "Grain's mix", _grain),
    ):
        if importlib.util.find_spec(module) is None:
            yield f"{name}: not run, as {module} is not installed", "", "", ""
            continue
        theirs = _speed(make(corpora))
        own = _speed(fx.BatchLoader(mix, batch_size=BATCH, seed=1))
        work = f"Fixed-size batches: {name} (in place of stock)"
        yield (
            work,
            f"{theirs:,.0f} rows/s",
            f"{own:,.0f} rows/s",
            f"{own / theirs:.1f}x",
        )
