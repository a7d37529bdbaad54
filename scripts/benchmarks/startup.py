"""Starting with 1,000 text corpora and 256,000 symbols, and adding a shard to 1,000.

A start is a new process, under a limit of 1,024 open files, timed from its launch
until it has its first batch. It runs the checks before training, as fairseq-train does.
"""

from __future__ import annotations

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from fairseq_ext.recipe.nodes.tree import CHECKS
from fairseq_ext.tasks.checks.verdict import Checks

from . import pairs, setups

ROWS = 1_000_000
SYMBOLS = 256_000
CORPORA = 1000
OPEN_FILES = 1024


def _write(folder: Path, words: pa.Array, numbers: range, rows: int) -> None:
    folder.mkdir(exist_ok=True)
    for number in numbers:
        for side, language in enumerate(("de", "en")):
            lines = pairs.as_lines(pairs.sentences(words, rows, 2 * number + side))
            (folder / f"{number:04d}.{language}").write_bytes(lines)


def _start(recipe: Path) -> np.ndarray:
    """Return the seconds to the first batch, by the clock and of CPU."""
    launched = time.time()
    done = subprocess.run(
        [sys.executable, "-m", __name__, str(recipe)],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "FAIRSEQ_EXT_CACHE": str(recipe.with_name("cache"))},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"starting failed:\n{done.stderr}")
    return np.array(done.stdout.split()[-2:], float) - [launched, 0]


def _first_batch(recipe: Path) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, most))
    task = pairs.loaded(recipe)
    parsed = task.ext_schema.settings.recipe
    for split in parsed.validation_splits:
        task.load_dataset(split)
    Checks(task.ext_splits, parsed, "train").enforce()
    next(setups.plan(task))
    print(time.time(), time.process_time())


def _seconds(clock: float, cpu: float) -> str:
    return f"{clock:.1f} s ({cpu:.1f} s of CPU)"


def _tokenised(folder: Path) -> int:
    return len(list(folder.glob("cache/*/tokens/*/*.bin")))


def _cost_of_checks(
    folder: Path, work: str, splits: dict[str, object], repeats: int
) -> setups.Row:
    """Compare warm starts, taking turns, with every check allowed and with none."""
    recipes = [folder / "unchecked.yaml", folder / "checked.yaml"]
    for recipe, allowed in zip(recipes, (CHECKS, ()), strict=True):
        recipe.write_text(json.dumps({"allow": allowed, **splits}))
    _start(recipes[1])  # This fills the cache.
    turns = [[_start(recipe) for recipe in recipes] for _ in range(repeats)]
    without, checked = np.median(turns, axis=0)
    return (
        f"Warm start with the checks before training, beside our own without: {work}",
        _seconds(*without),
        _seconds(*checked),
        "{:.3f} times as long ({:.3f} in CPU time)".format(*checked / without),
    )


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    folder, many = folder / "startup", max(20, int(CORPORA * min(scale, 1)))
    words = pairs.write_dictionary(folder, max(1000, int(SYMBOLS * min(scale, 1))))
    rows, recipes = max(many, int(ROWS * scale)), []
    for count in (10, many):
        _write(folder / str(count), words, range(count), rows // count)
        corpora = {f"c{n}": {"text": f"{count}/{n:04d}"} for n in range(count)}
        node = {"temperature": 5, "corpora": corpora}
        recipes.append(pairs.write_recipe(folder, node, f"mix{count}"))
    _write(folder / "valid", words, range(many + 1, many + 2), min(rows, 3000))
    time.sleep(2)  # A file's digest is remembered only once the file has settled.
    cold = [_start(recipe) for recipe in recipes]
    repeats = 3 if scale >= 1 else 1
    turns = [[_start(recipe) for recipe in recipes] for _ in range(repeats)]
    warm = np.median(turns, axis=0)
    for name, (few, all_) in {"Cold": cold, "Warm": warm}.items():
        yield (
            f"{name} start, imports included: {rows:,} pairs and {len(words) + 4:,} "
            f"symbols in {many:,} text corpora, beside our own in 10",
            _seconds(*few),
            _seconds(*all_),
            "{:.2f} times as long ({:.2f} in CPU time)".format(*all_ / few),
        )
    training = json.loads(recipes[1].read_text())["train"]
    splits = {"train": training, "valid": {"text": "valid/*"}}
    yield _cost_of_checks(folder, f"{many:,} corpora", splits, 2 * repeats - 1)
    splits = {
        "train": {"text": "10/*", "slice": {"start": 0.1, "shuffle": True}},
        "valid": {"text": "10/*", "slice": {"stop": 0.1, "shuffle": True}},
    }
    yield _cost_of_checks(folder, "shuffled slices of one", splits, 2 * repeats - 1)
    shards = pairs.write_recipe(folder, {"text": f"{many}/*"}, "shards")
    before, built = _start(shards), _tokenised(folder)
    _write(folder / str(many), words, range(many, many + 1), rows // many)
    after = _start(shards)
    yield (
        f"Start with a glob of {many:,} shards in the cache, and then with one more",
        "",
        f"{_seconds(*before)} and {_seconds(*after)}",
        f"{_tokenised(folder) - built} files tokenised, one for each language",
    )
    shutil.rmtree(folder)


if __name__ == "__main__":
    _first_batch(Path(sys.argv[1]))
