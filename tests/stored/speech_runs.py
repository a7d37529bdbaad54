"""Runs of the speech tasks, whose positions 499c863_speech.json holds.

That release (0.3.0) wrote it, when this file was run with its package:

    PYTHONPATH=RELEASE:tests python -m stored.speech_runs
"""

import hashlib
import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from fairseq_ext.samples.trees import leaves
from support.corpora import iterator, set_up
from support.labelled_speech import CTC, hubert_task, write_dictionary

POSITIONS = Path(__file__).absolute().with_name("499c863_speech.json")
_RECIPE = """
train:
  weight_by: tokens
  corpora:
    a: {task: a, weight: 1, slice: {start: 2}}
    b: {task: b, weight: 1, filter: {max_length: {%s}}}
"""
_LIMITS = "--min-sample-size 2000 --max-sample-size 3500"
_HUBERT = {"label_rate": 50, "min_sample_size": 2000, "max_sample_size": 3500}
RUNS = {
    "wav2vec": "a --task ext_audio_pretraining --arch wav2vec2 --recipe audio.yaml",
    "wav2vec, cropped": (
        f"a --task ext_audio_pretraining --arch wav2vec2 --recipe audio.yaml {_LIMITS}"
    ),
    "ctc": f"a --task ext_audio_finetuning {CTC} --recipe audio.yaml {_LIMITS}",
    "ctc, no recipe": f"b --task ext_audio_finetuning {CTC} --batch-order stock",
    "hubert": {**_HUBERT, "recipe": "audio.yaml"},
    "speech to text": "s2t/a --task ext_speech_to_text --recipe s2t/frames.yaml",
    "speech to text, no recipe": "s2t/a --task ext_speech_to_text",
}


def write_data():
    """Write the runs' files into the working folder. They are alike everywhere."""
    rng = np.random.RandomState(0)
    for name, rows in ("a", 30), ("b", 11):
        features = Path("s2t", name)
        features.mkdir(parents=True)
        write_dictionary(Path(name, "dict.ltr.txt"), "|ABC")
        write_dictionary(Path(name, "dict.km.txt"), range(10))
        write_dictionary(features / "dict.txt", "|ABC")
        lines = {"tsv": [name], "ltr": [], "km": []}
        table = ["id\taudio\tn_frames\ttgt_text"]
        for row in range(rows):
            size = 0 if (name, row) == ("a", 7) else rng.randint(1600, 4400)
            clip = rng.randint(-9999, 9999, size).astype(np.int16)
            soundfile.write(f"{name}/{row}.wav", clip, 16_000)
            letters = " ".join([*rng.choice([*"ABC"], rng.randint(1, 4)), "|"])
            lines["tsv"].append(f"{row}.wav\t{size}")
            lines["ltr"].append(letters)
            lines["km"].append(" ".join(map(str, rng.randint(10, size=size // 320))))
            frames = rng.randint(99, size=(10 + size // 160, 8)).astype(np.float32)
            np.save(features / f"{row}.npy", frames)
            table.append(f"{row}\t{features}/{row}.npy\t{len(frames)}\t{letters}")
        for kind, text in lines.items():
            Path(name, f"train.{kind}").write_text("\n".join([*text, ""]))
        (features / "train.tsv").write_text("\n".join([*table, ""]))
        (features / "config.yaml").write_text(
            "input_feat_per_channel: 8\nshuffle: true\n"
            "transforms: {_train: [specaugment]}\n"
            "specaugment: {freq_mask_N: 1, freq_mask_F: 4, mask_value: -1}"
        )
    Path("audio.yaml").write_text(_RECIPE % "source: 4200")
    Path("s2t/frames.yaml").write_text(_RECIPE % "frames: 35")


def _fingerprint(batch):
    values = [(path, np.asarray(value).tolist()) for path, value in leaves(batch)]
    return hashlib.sha256(repr(sorted(values)).encode()).hexdigest()[:12]


def play(run, steps, state=None):
    """Return hashes of the next batches, crops and masks too, and the position."""
    if run == "hubert":
        task = hubert_task("ext_hubert_pretraining", "a", **RUNS[run])
    else:
        task = set_up(RUNS[run])
    epochs = iterator(
        task,
        max_tokens=100 if "text" in run else 9000,
        epoch=state["epoch"] if state else 1,
    )
    if state:
        epochs.load_state_dict(state)
    endless = (batch for _ in itertools.count() for batch in epochs.next_epoch_itr())
    return list(
        map(_fingerprint, itertools.islice(endless, steps))
    ), epochs.state_dict()


if __name__ == "__main__":
    stored = {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        for name in RUNS:
            _, position = play(name, 2)
            stored[name] = {"state": position, "following": play(name, 24, position)[0]}
    POSITIONS.write_text(json.dumps(stored) + "\n")
