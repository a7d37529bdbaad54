"""What the journal costs, and how long ``rows`` takes on 20 million rows."""

from __future__ import annotations

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from fairseq import tasks
from fairseq.trainer import Trainer

from fairseq_ext.epochs.journal import journal_name

from . import commands, setups

UPDATES, SMALL_ROWS, LARGE_ROWS = 100_000, 30_000, 20_000_000
#: A small model on small batches, so that the journal's share of an update is large.
TINY = ["--arch", "transformer_tiny", "--optimizer", "adam", "--cpu"]
TINY_TOKENS = 500


def _flags(folder: Path, rows: int, *, tokens: bool) -> list[object]:
    """Write a plain mix of three corpora, and return the flags that train on it."""
    folders = setups.corpora(folder, 3, rows, tokens=tokens)
    nodes = {
        str(number): {"binarized": str(own), "ratio": ratio}
        for number, (own, ratio) in enumerate(zip(folders, (0.5, 1, 1.5), strict=True))
    }
    recipe = folders[0] / "tracing.yaml"
    recipe.write_text(json.dumps({"train": {"corpora": nodes}}))
    return [folders[0], "--task", "ext_translation", "--recipe", recipe, *TINY]


class _Counter:
    """Stands in for the trainer, so that only the feeding is timed."""

    updates = 0

    def get_num_updates(self) -> int:
        return self.updates


def _feed(flags: list[object], save_dir: Path, updates: int) -> float:
    """Return the seconds of CPU that each update's batch takes, planning included."""
    task = tasks.setup_task(setups.config_of(*flags, "--save-dir", save_dir).task)
    task.load_dataset("train")
    trainer, epoch, start = _Counter(), 0, time.process_time()
    while trainer.updates < updates:
        task.ext_meet_trainer(trainer)
        for _ in setups.plan(task, epoch=(epoch := epoch + 1)):
            trainer.updates += 1
            if trainer.updates == updates:
                break
    return (time.process_time() - start) / updates


def _update_seconds(flags: list[object], updates: int) -> float:
    cfg = setups.config_of(*flags, "--max-tokens", TINY_TOKENS, "--num-workers", 0)
    task = tasks.setup_task(cfg.task)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    trainer = Trainer(cfg, task, model, criterion)
    batches, seconds = trainer.get_train_iterator(epoch=1).next_epoch_itr(), []
    for _ in range(updates):
        batch, start = next(batches), time.process_time()
        trainer.train_step([batch])
        seconds.append(time.process_time() - start)
    return min(seconds)


def _journal_costs(folder: Path, scale: float) -> Iterator[setups.Row]:
    flags = _flags(folder, max(300, int(SMALL_ROWS * scale)), tokens=True)
    updates, kept, times = int(UPDATES * scale), folder / "kept", []
    for _ in range(3 if scale >= 1 else 1):
        shutil.rmtree(kept, ignore_errors=True)
        kept.mkdir()
        # Where there is no --save-dir, no journal is kept.
        times.append([_feed(flags, path, updates) for path in (folder / "no", kept)])
    without, with_one = np.min(times, axis=0)
    update = _update_seconds(flags, 10 if scale >= 1 else 1)
    yield (
        "CPU time to feed an update, without a journal and with one",
        f"{without * 1e6:.1f} µs",
        f"{with_one * 1e6:.1f} µs",
        f"{(with_one - without) / update:.4%} of a tiny model's {update * 1e3:.0f} ms",
    )
    written = (kept / journal_name()).read_bytes()
    epochs = written.count(b'"round"')
    size = f"{len(written) / 1e6:.3f} MB"
    yield f"The journal of {updates:,} updates in {epochs:,} epochs", "", size, ""


def _until(marker: str, name: str, *arguments: object) -> np.ndarray:
    """Run a command. Return the seconds, by the clock and of CPU, until it printed."""
    line, start, found = [commands.program(name), *map(str, arguments)], time.time(), []
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for text in process.stdout or ():
            if marker in text:  # The last such line counts.
                cpu = psutil.Process(process.pid).cpu_times()
                found = [time.time() - start, cpu.user + cpu.system]
    if process.returncode or not found:
        raise RuntimeError(f"{name} failed:\n{text}")
    return np.array(found)


def _rows_beside_a_start(folder: Path, scale: float) -> Iterator[setups.Row]:
    rows, model = int(LARGE_ROWS * scale), folder / "traced"
    flags = [*_flags(folder, rows, tokens=False), "--user-dir", commands.USER_DIR]
    flags += ["--max-tokens", setups.MAX_TOKENS, "--max-update", 1, "--no-save"]
    flags += ["--save-dir", model, "--disable-validation", "--num-workers", 0]
    time.sleep(2)  # A file's digest is remembered only once the file has settled.

    def start() -> np.ndarray:
        return _until("Start iterating over samples", "fairseq-train", *flags)

    def trace() -> np.ndarray:
        return _until('"line"', "fairseq-ext", "rows", model, "--update", 1, "--json")

    def cell(seconds: np.ndarray) -> str:
        return "{:.1f} s ({:.1f} s of CPU)".format(*seconds)

    first = start()
    turns = [[start(), trace()] for _ in range(3)] if scale >= 1 else [[first, trace()]]
    warm, traced = np.median(turns, axis=0)
    yield (
        f"`rows` on {rows:,} pairs, beside a warm start of training",
        cell(warm),
        cell(traced),
        "{:.2f} times as long ({:.2f} in CPU time)".format(*traced / warm),
    )
    size = sum(file.stat().st_size for file in folder.glob(f"3x{rows}-False/*/train.*"))
    yield f"The first start, which hashes {size / 1e6:,.0f} MB", "", cell(first), ""


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    yield from _journal_costs(folder, scale)
    yield from _rows_beside_a_start(folder, scale)
