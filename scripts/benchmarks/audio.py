"""Feeding speech on one core, beside stock fairseq and beside Lhotse.

Lhotse needs an environment of its own. Give its Python as LHOTSE_PYTHON.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import soundfile

from . import isolated, setups

RATE, BATCH_SECONDS, TURNS = 16_000, 200, 5
MAPS = [
    {"speed": [0.9, 1.0, 1.1]},
    {"noise": {"from": "noise*.wav", "p": 0.5, "snr": [5, 20]}},
]
#: Returns the seconds of audio that one epoch gave, and of CPU that it took.
Epoch = Callable[[], tuple[float, float]]


def _voice(rng: np.random.Generator, frames: int) -> np.ndarray:
    """A wandering tone in faint noise, which compresses about as speech does."""
    phase = np.cumsum(0.08 + 0.05 * np.sin(np.arange(frames) / 3000))
    return 0.3 * np.sin(phase) + 0.01 * rng.standard_normal(frames)


def _write_lists(place: Path, clips: list[tuple[str, int]]) -> None:
    files = {
        "clips.tsv": ["audio\ttext", *(f"{name}\tab ab" for name, _ in clips)],
        "train.tsv": [str(place), *(f"{name}\t{size}" for name, size in clips)],
        "train.ltr": ["a b | a b |"] * len(clips),
        "dict.ltr.txt": ["| 1", "a 1", "b 1"],
    }
    for name, lines in files.items():
        (place / name).write_text("\n".join([*lines, ""]))


def _clips(place: Path, rows: int, rate: int, suffix: str) -> Path:
    """Write clips of two to ten seconds, and three recordings of noise."""
    place.mkdir()
    rng, clips = np.random.default_rng(rows), []
    for row, size in enumerate(rng.integers(2 * rate, 10 * rate, rows).tolist()):
        soundfile.write(place / f"{row}.{suffix}", _voice(rng, size), rate)
        clips.append((f"{row}.{suffix}", size))
    for seconds in 3, 20, 60:
        noise = rng.uniform(-0.3, 0.3, seconds * RATE)
        soundfile.write(place / f"noise{seconds}.wav", noise, RATE)
    _write_lists(place, clips)
    return place


def _task(place: Path, node: dict[str, Any] | None) -> Any:
    flags = "--task audio_finetuning --labels ltr"
    if node is not None:
        (place / "mix.yaml").write_text(json.dumps({"train": node}))
        flags = f"--task ext_audio_finetuning --labels ltr --recipe {place}/mix.yaml"
    return setups.task_of(place, *flags.split())


def _iterator(task: Any) -> Any:
    if "train" not in task.datasets:
        task.load_dataset("train")
    return task.get_batch_iterator(
        task.dataset("train"),
        max_tokens=BATCH_SECONDS * RATE,
        disable_iterator_cache=True,
    )


def _epoch(task: Any) -> tuple[float, float]:
    epochs, start = _iterator(task), time.process_time()
    masks = (batch["net_input"]["padding_mask"] for batch in epochs.next_epoch_itr())
    samples = sum(mask.numel() - np.count_nonzero(mask.numpy()) for mask in masks)
    return samples / RATE, time.process_time() - start


def _lhotse_epoch(python: str, place: Path) -> tuple[float, float]:
    script = Path(__file__).with_name("lhotse_epoch.py")
    # -I keeps this folder's modules, and our own path, out of that environment.
    output = subprocess.check_output([python, "-I", script, place, str(BATCH_SECONDS)])
    seconds, cpu_seconds = json.loads(output.splitlines()[-1])
    return seconds, cpu_seconds


def _compared(work: str, theirs: Epoch | None, ours: Epoch, turns: int) -> setups.Row:
    """Take turns, after an epoch that fills the caches."""
    sides = [side for side in (theirs, ours) if side]
    found = [[side() for side in sides] for _ in range(1 + turns)][1:]
    speeds = [
        statistics.median(audio / max(cpu, 1e-9) for audio, cpu in own)
        for own in zip(*found, strict=True)
    ]
    shown = [f"{speed:,.0f} s of audio/s" for speed in speeds]
    if theirs is None:
        return work, "", shown[0], ""
    return work, shown[0], shown[1], f"{speeds[1] / speeds[0]:.2f}x"


def _stretches(place: Path, seconds: int) -> tuple[Any, Any]:
    """Return a task for the clips of one recording as files, and one as stretches."""
    place.mkdir()
    rng, lines, clips = np.random.default_rng(0), ["audio,start,end,text"], []
    with soundfile.SoundFile(place / "long.flac", "w", RATE, 1) as recording:
        for start in range(0, seconds, 6):
            clip = _voice(rng, 6 * RATE)
            recording.write(clip)
            soundfile.write(place / f"{start}.flac", clip[: 5 * RATE], RATE)
            clips.append((f"{start}.flac", 5 * RATE))
            lines.append(f"long.flac,{start},{start + 5},ab ab")
    _write_lists(place, clips)
    (place / "stretches.csv").write_text("\n".join(lines))
    return tuple(_task(place, {"records": n}) for n in ("clips.tsv", "stretches.csv"))


def _many_clips(place: Path, rows: int) -> Path:
    """Each clip is a name of one of a few files, which saves the disk."""
    place.mkdir()
    for row in range(rows):
        path, first = place / f"{row}.wav", place / f"{row - row % 50_000}.wav"
        if path == first:
            soundfile.write(path, np.zeros(RATE + row // 1000), RATE)
        else:
            os.link(first, path)
    _write_lists(place, [(f"{n}.wav", RATE + n // 50_000 * 50) for n in range(rows)])
    return place


class _Counted(soundfile.SoundFile):
    opened = itertools.count()

    def __init__(self, *arguments: Any) -> None:
        next(self.opened)
        super().__init__(*arguments)


def _start(place: Path, node: dict[str, Any] | None) -> int:
    """Load a split and plan its first epoch. Return how many clips were opened."""
    task = _task(place, node)
    with mock.patch.object(soundfile, "SoundFile", _Counted):
        len(_iterator(task))
    return next(_Counted.opened)


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    rows, turns = max(int(400 * scale), 4), TURNS if scale >= 0.1 else 1
    for suffix in "wav", "flac":
        place = _clips(folder / f"plain-{suffix}", rows, RATE, suffix)
        stock = partial(_epoch, _task(place, None))
        for name, node in (
            ("table", {"records": "clips.tsv"}),
            ("manifest", {"task": "."}),
        ):
            ours = partial(_epoch, _task(place, node))
            yield _compared(f"{suffix} at 16 kHz, from a {name}", stock, ours, turns)

    python = os.environ.get("LHOTSE_PYTHON")
    for suffix in "wav", "flac", "mp3":
        place = _clips(folder / f"resampled-{suffix}", rows // 2, 48_000, suffix)
        ours = partial(_epoch, _task(place, {"records": "clips.tsv", "map": MAPS}))
        lhotse = partial(_lhotse_epoch, python, place) if python else None
        work = f"{suffix} at 48 kHz with speed and noise, beside Lhotse"
        yield _compared(work, lhotse, ours, min(turns, 3))

    seconds = max(int(3600 * scale), 12)
    files, stretches = (
        partial(_epoch, t) for t in _stretches(folder / "long", seconds)
    )
    work = f"Stretches of a FLAC of {seconds:,} s, beside our speed on files"
    yield _compared(work, files, stretches, turns)

    rows = int(1_000_000 * scale)
    place, cache = _many_clips(folder / "many", rows), folder / "cache"
    stock = isolated.measure(partial(_start, place, None), cache)
    for name in "cold", "warm":
        ours = isolated.measure(partial(_start, place, {"records": "clips.tsv"}), cache)
        yield (
            f"A {name} start on a table of {rows:,} clips; stock on a manifest",
            f"{stock.seconds:.1f} s",
            f"{ours.seconds:.1f} s, {ours.result:,} clips opened",
            "",
        )
