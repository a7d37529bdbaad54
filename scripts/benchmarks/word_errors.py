"""What ``speed`` and ``noise`` do to a small model's WER on a speaker it never heard.

The corpus is the Free Spoken Digit Dataset. The noisy test has white noise at 10 dB,
from a recording that training does not use.
"""

from __future__ import annotations

import contextlib
import io
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from fairseq_ext.cli import vocab

from . import commands, setups

RATE, EPOCHS = 8000, 20
SPEAKERS = ("george", "nicolas", "theo")
SPEED = {"speed": [0.9, 1.0, 1.1]}
NOISE = {"noise": {"from": "training-noise.wav", "p": 0.5, "snr": [5, 20]}}
MAPS = {
    "No maps": [],
    "Speed": [SPEED],
    "Noise": [NOISE],
    "Speed and noise": [SPEED, NOISE],
}
CONFIG = {
    "sample_rate": RATE,
    "input_feat_per_channel": 40,
    "shuffle": True,
    "transforms": {"*": ["utterance_cmvn"]},
}
MODEL = (
    "--arch s2t_transformer_s --encoder-layers 2 --decoder-layers 1 "
    "--conv-channels 128 --encoder-embed-dim 64 --encoder-ffn-embed-dim 128 "
    "--optimizer adam --lr 3e-3 --lr-scheduler inverse_sqrt --warmup-updates 100 "
    "--clip-norm 5 --disable-validation --no-epoch-checkpoints"
)


def _recipe(table: Path, speaker: str, maps: list[Any]) -> dict[str, Any]:
    heard = {"records": str(table), "where": {"speaker": {"not": speaker}}}
    unheard = {"records": str(table), "where": {"speaker": speaker}}
    noise = {"noise": {"from": "test-noise.wav", "snr": 10}}
    return {
        "train": {**heard, "map": maps},
        "test_clean": unheard,
        "test_noisy": {**unheard, "map": [noise]},
    }


def _word_error_rates(place: Path, recipe: dict[str, Any], epochs: int) -> list[float]:
    (path := place / "mix.yaml").write_text(json.dumps(recipe))
    flags = ["--task", "ext_speech_to_text", "--recipe", str(path)]
    with contextlib.redirect_stdout(io.StringIO()):
        vocab.main([*flags, "--dest", str(place), "--force"])
    flags += ["--user-dir", str(commands.USER_DIR)]
    flags += shlex.split("--max-tokens 2000 --cpu --num-workers 0")
    model = place / "model/checkpoint_last.pt"
    model.unlink(missing_ok=True)
    run = ["--max-epoch", epochs, "--save-interval", epochs, "--save-dir", model.parent]
    commands.output_of("fairseq-train", place, *flags, *shlex.split(MODEL), *run)
    flags += shlex.split(f"--path {model} --beam 1 --max-len-b 3 --scoring wer --quiet")
    logs = (
        commands.output_of("fairseq-generate", place, *flags, "--gen-subset", split)
        for split in ("test_clean", "test_noisy")
    )
    return [float(re.findall(r"WER: ([\d.]+)", log)[-1]) for log in logs]


def run(folder: Path, scale: float, data: Path) -> Iterator[setups.Row]:
    (place := folder / "digits").mkdir()
    (place / "config.yaml").write_text(json.dumps(CONFIG))
    for seed, name in enumerate(("training", "test")):
        noise = np.random.default_rng(seed).normal(0, 0.1, 60 * RATE)
        soundfile.write(place / f"{name}-noise.wav", noise, RATE)
    table, epochs = data / "fsdd_en/segments.tsv", max(1, round(EPOCHS * scale))
    is_whole = scale >= 0.1
    for name in MAPS if is_whole else list(MAPS)[-1:]:
        rates = [
            _word_error_rates(place, _recipe(table, speaker, MAPS[name]), epochs)
            for speaker in SPEAKERS[: None if is_whole else 1]
        ]
        for test, own in zip(("clean", "noisy"), zip(*rates, strict=True), strict=True):
            work = f"{name}: WER on {test} speech, mean (each speaker)"
            yield work, "", setups.mean_and_each(list(own), "{:.1f}"), ""
