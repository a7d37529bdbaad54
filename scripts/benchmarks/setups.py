"""Generated corpora, and the two ways of loading them that are compared."""

from __future__ import annotations

import json
import os
import pickle
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import data, options, tasks
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

import fairseq_ext  # noqa: F401
from fairseq_ext.core.indexed import IndexedWriter

Row = tuple[str, str, str, str]
WORDS = 32_000
MAX_TOKENS = 4096


def corpora(folder: Path, count: int, rows: int, *, tokens: bool = True) -> list[Path]:
    """Return folders with ``rows`` pairs in all, of about 25 tokens a side.

    Without ``tokens`` the .bin files are holes: planning reads only lengths.
    """
    folders = [folder / f"{count}x{rows}-{tokens}" / str(n) for n in range(count)]
    words = "".join(f"w{n} 1\n" for n in range(WORDS - 5)) + "<tag> 1\n"
    for number, place in enumerate(folders):
        if place.exists():
            continue
        place.mkdir(parents=True)
        rng = np.random.default_rng(number)
        source = 2 + rng.gamma(3, 23 / 3, rows // count).astype(np.int64)
        target = np.maximum(2, source * rng.normal(1, 0.15, len(source))).astype(int)
        for language, lengths in ("de", source), ("en", target):
            (place / f"dict.{language}.txt").write_text(words)
            ids = np.empty(0)
            if tokens:
                ids = rng.integers(4, WORDS - 1, lengths.sum())
                ids[lengths.cumsum() - 1] = 2
            with IndexedWriter(place / f"train.de-en.{language}", WORDS) as writer:
                writer.write(ids, lengths)
            os.truncate(place / f"train.de-en.{language}.bin", 2 * lengths.sum())
    return folders


def counts(scale: float) -> tuple[int, ...]:
    """Return the numbers of corpora to try. A tiny scale only shows that all runs."""
    return (3, 100) if scale >= 0.01 else (3,)


@cache
def _pickled_config(*argv: str) -> bytes:
    args = options.parse_args_and_arch(options.get_training_parser(), list(argv))
    return pickle.dumps(convert_namespace_to_omegaconf(args))


def config_of(*arguments: object) -> Any:
    """Return a fresh config for flags of ``fairseq-train``, each set parsed once."""
    return pickle.loads(_pickled_config(*map(str, arguments)))


def task_of(*arguments: object) -> Any:
    return tasks.setup_task(config_of(*arguments, "--arch", "lstm").task)


def ours(folders: list[Path], each: dict[str, Any] | None = None, **mix: Any) -> Any:
    """Return ext_translation, with a recipe over the folders loaded."""
    nodes = {
        str(n): {"binarized": str(f), **(each or {})} for n, f in enumerate(folders)
    }
    recipe = folders[0] / "recipe.yaml"
    recipe.write_text(json.dumps({"train": {"corpora": nodes, **mix}}))
    task = task_of(folders[0], "--task", "ext_translation", "--recipe", recipe)
    task.load_dataset("train")
    return task


def pairs(
    task: Any, folders: list[Path], wrap: Callable[[Any], Any] | None = None
) -> Any:
    """Return stock at its best: one pair dataset over concatenated columns."""
    sides = []
    for language in ("de", "en"):
        parts = [MMapIndexedDataset(f"{f}/train.de-en.{language}") for f in folders]
        if wrap and language == "de":
            parts = [wrap(part) for part in parts]
        column = parts[0] if len(parts) == 1 else data.ConcatDataset(parts)
        sides += [column, column.sizes, task.source_dictionary]
    return data.LanguagePairDataset(*sides)


def stock(folders: list[Path], wrap: Callable[[Any], Any] | None = None) -> Any:
    task = task_of(folders[0], "--task", "translation")
    task.datasets["train"] = pairs(task, folders, wrap)
    return task


def plan(task: Any, **arguments: Any) -> Any:
    """Do what the trainer does before an epoch's first step."""
    iterator = task.get_batch_iterator(
        task.dataset("train"),
        max_tokens=MAX_TOKENS,
        max_positions=(1024, 1024),
        ignore_invalid_inputs=True,
        required_batch_size_multiple=8,
        disable_iterator_cache=True,
        **arguments,
    )
    return iterator.next_epoch_itr()


def mean_and_each(values: list[float], form: str) -> str:
    """Return a table cell such as ``4.0 (3.9, 4.1)``."""
    each = ", ".join(form.format(value) for value in values)
    return f"{form.format(statistics.mean(values))} ({each})"


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result
