"""``filter: {unique: true}`` on 50 million pairs, of which a fifth are repeats."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from . import pairs, setups
from .isolated import measure

ROWS = 50_000_000
_BLOCK_ROWS = 1 << 20


def _write(folder: Path, rows: int) -> int:
    """Write pairs that spell random numbers, and return how many differ."""
    pairs.write_dictionary(folder, 1000)
    rng, seen = np.random.default_rng(1), np.zeros(2 * rows, bool)
    with open(folder / "train.de", "wb") as de, open(folder / "train.en", "wb") as en:
        for start in range(0, rows, _BLOCK_ROWS):
            numbers = rng.integers(len(seen), size=min(_BLOCK_ROWS, rows - start))
            seen[numbers] = True
            # Either side alone repeats far more often than the pair does.
            for file, side in zip((de, en), np.divmod(numbers, 1000), strict=True):
                file.write(pairs.as_lines("w1 ", pa.array(side).cast(pa.string())))
    return int(seen.sum())


def _by_set(folder: Path) -> int:
    with open(folder / "train.de", "rb") as de, open(folder / "train.en", "rb") as en:
        return len(set(zip(de, en, strict=True)))


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    folder, rows = folder / "unique", max(1000, int(ROWS * scale))
    node, cache = {"text": "train", "filter": {"unique": True}}, folder / "cache"
    _write(folder, rows // 25)
    theirs = measure(partial(_by_set, folder), cache)
    recipe = pairs.write_recipe(folder, node)
    if measure(partial(pairs.rows_of, recipe), cache).result != theirs.result:
        raise RuntimeError("`unique` and a Python set disagree")
    distinct = _write(folder, rows)
    plain = pairs.write_recipe(folder, {"text": "train"}, "plain")
    measure(partial(pairs.rows_of, plain), cache)
    cold, warm = (measure(partial(pairs.rows_of, recipe), cache) for _ in range(2))
    shutil.rmtree(folder)
    if not cold.result == warm.result == distinct:
        raise RuntimeError(f"`unique` kept {cold.result} rows, not {distinct}")
    each = (cold.peak - cold.before) / rows
    by_set = (theirs.peak - theirs.before) / (rows // 25)
    yield (
        f"`unique` keeps {distinct:,} of {rows:,} pairs: peak private memory above "
        f"the imports, beside a Python set of {rows // 25:,}",
        f"{by_set:.0f} bytes a row",
        f"{each:.1f} bytes a row",
        "",
    )
    yield (
        "Its time once the text is tokenised, and at the next start",
        "",
        f"{cold.seconds:.1f} s and {warm.seconds:.1f} s",
        "",
    )
