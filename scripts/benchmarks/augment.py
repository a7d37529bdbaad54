"""Text noise on one core, against OpusTrainer with the same settings.

Both sides put 5% of the rows in capitals, 5% in title case and 5% through typos, and
join 1% with one to three others. OpusTrainer gives lines of text, which a trainer has
yet to tokenise; fairseq-ext gives padded batches of SentencePiece ids.

The corpus is the real German-English training text, repeated up to ``ROWS``. It has
fewer distinct words than a real corpus of that size, which favours our tokenising.
OpusTrainer is timed as a whole command, at its fastest on one core (no worker
processes). Ours is timed once fairseq has been imported and has parsed its flags, which
a run with either tool would wait for. OpusTrainer pins an old SentencePiece, so install
it in an environment of its own, and put that on the PATH.
"""

from __future__ import annotations

import gc
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fairseq import tasks

from . import commands, setups
from .isolated import measure

ROWS = 1_000_000
PIECES = 8000
NOISE = {
    "augment": [{"upper_case": 0.05}, {"title_case": 0.05}, {"typos": 0.05}],
    "map": [{"join": {"p": 0.01, "rows": [2, 4]}}],
}
MODIFIERS = [
    {"UpperCase": 0.05},
    {"TitleCase": 0.05},
    {"Typos": 0.05},
    {"Merge": 0.01, "min_lines": 2, "max_lines": 4},
]
MISSING = "not on the PATH"


def run(folder: Path, scale: float, data: Path) -> Iterator[setups.Row]:
    rows = max(200, int(ROWS * scale))
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work = Path(name)
        _write_corpus(work, data, rows)
        clean, noisy = (
            _recipe(work, "clean", "all"),
            _recipe(work, "noisy", "all", NOISE),
        )
        measure(partial(_feed, clean, batches=1), work / "clean")
        their_pass = _opustrainer_seconds(work)
        cold = measure(partial(_feed, noisy, batches=1), work / "noisy").result
        warm = measure(partial(_feed, noisy), work / "noisy").result
        before, after = (_megabytes(work / cache) for cache in ("clean", "noisy"))

    speed = warm.rows / warm.seconds
    yield (
        f"Text noise, {rows:,} pairs, warm cache: load, plan and batch an epoch "
        "(stock: OpusTrainer)",
        f"{rows / their_pass:,.0f} rows/s" if their_pass else MISSING,
        f"{speed:,.0f} rows/s",
        f"{speed * their_pass / rows:.1f}x" if their_pass else "",
    )
    yield (
        "The same, empty cache: to the first batch (stock: one pass of OpusTrainer)",
        f"{their_pass:.2f} s" if their_pass else MISSING,
        f"{cold.seconds:.2f} s ({cold.cpu_seconds:.2f} s of CPU)",
        f"{cold.seconds / their_pass:.2f} passes" if their_pass else "",
    )
    yield (
        "Size of the cache (stock: ours without noise)",
        f"{before:.2f} MB",
        f"{after:.2f} MB",
        f"{after / before:.2f} times the size",
    )


def _write_corpus(work: Path, data: Path, rows: int) -> None:
    """Write the pairs for both tools, and a vocabulary made from each pair once."""
    sides = [
        [
            " ".join(line.split())  # A tab would be a third field for OpusTrainer.
            for file in sorted(data.glob(f"*_de-en/train.{language}"))
            for line in file.read_bytes().decode().removesuffix("\n").split("\n")
        ]
        for language in ("de", "en")
    ]
    pairs = [pair for pair in zip(*sides, strict=True) if all(pair)][:rows]
    repeated = list(itertools.islice(itertools.cycle(pairs), rows))
    for name, chosen in ("once", pairs), ("all", repeated):
        for side, language in enumerate(("de", "en")):
            text = "".join(f"{pair[side]}\n" for pair in chosen)
            (work / f"{name}.{language}").write_bytes(text.encode())
    (work / "all.tsv").write_bytes("".join(f"{a}\t{b}\n" for a, b in repeated).encode())
    words = {word for pair in pairs for side in pair for word in side.split()}
    pieces = min(PIECES, 80 + len(words) // 4)
    commands.make_vocab(
        _recipe(work, "vocab", "once", NOISE), "--sentencepiece", pieces
    )


def _recipe(
    work: Path, name: str, prefix: str, noise: dict[str, object] | None = None
) -> Path:
    path = work / f"{name}.yaml"
    train = {"text": prefix, **(noise or {})}
    path.write_text(json.dumps({"tokenizer": "spm.model", "train": train}))
    return path


def _one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


class _Fed(NamedTuple):
    rows: int
    seconds: float
    cpu_seconds: float


def _feed(recipe: Path, batches: int | None = None) -> _Fed:
    """Do what ``fairseq-train`` does with the data, for all or some batches."""
    _one_core()
    flags = [recipe.parent, "--task", "ext_translation", "--recipe", recipe]
    config = setups.config_of(*flags, "-s", "de", "-t", "en", "--arch", "lstm")
    gc.collect()
    start, cpu = time.perf_counter(), time.process_time()
    task = tasks.setup_task(config.task)
    task.load_dataset("train")
    steps = itertools.islice(setups.plan(task), batches)
    rows = sum(batch["nsentences"] for batch in steps)
    return _Fed(rows, time.perf_counter() - start, time.process_time() - cpu)


def _opustrainer_seconds(work: Path) -> float | None:
    """Return the time of one pass over the corpus; None if it is not installed."""
    program = shutil.which("opustrainer-train")
    if program is None:
        return None
    config = {
        "datasets": {"all": "all.tsv"},
        "stages": ["only"],
        "only": ["all 1.0", "until all 1"],
        "modifiers": MODIFIERS,
        "seed": 1,
    }
    (work / "opus.yml").write_text(json.dumps(config))
    command = [program, "--config", work / "opus.yml", "--do-not-resume", "--sync"]
    command += ["--workers", "0", "--temporary-directory", work, "wc", "-l"]
    seconds, done = setups.timed(
        partial(subprocess.run, command, capture_output=True, preexec_fn=_one_core)
    )
    if done.returncode or not int(done.stdout):
        raise RuntimeError(f"OpusTrainer failed:\n{done.stderr.decode()}")
    return seconds


def _megabytes(folder: Path) -> float:
    return (
        sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
    )
