"""Each task with a recipe of one corpus, beside the stock task on the same rows."""

from __future__ import annotations

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from fairseq import tasks
from fairseq.data.indexed_dataset import MMapIndexedDataset
from omegaconf import OmegaConf

from . import setups
from .cases import Case, Feeds, by_each_interface, by_task

RATE, UNIT_RATE, FRAME_RATE = 16_000, 50, 100
DENOISING = "--mask 0.3 --mask-length span-poisson --poisson-lambda 3.5 "
DENOISING += "--replace-length 1 --rotate 0 --permute-sentences 1"


def _text_folder(folder: Path, rows: int) -> Path:
    """Return generated pairs, also laid out for language models and classifiers."""
    [place] = setups.corpora(folder, 1, rows)
    if (place / "train.bin").exists():
        return place
    words = (place / "dict.en.txt").read_text().replace("w0 1", ". 1")
    for stem in ("train", "input0/train"):
        (place / stem).parent.mkdir(exist_ok=True)
        (place / stem).with_name("dict.txt").write_text(words)
        for suffix in (".bin", ".idx"):
            pairs = place / f"train.de-en.en{suffix}"
            shutil.copy(pairs, place / f"{stem}{suffix}")
    (place / "label").mkdir()
    (place / "label/train.label").write_text("0.5\n" * rows)
    return place


def _write_table(place: Path) -> None:
    """Write the classifier's rows as the table that a recipe reads."""
    task = setups.task_of(place, "--task", "language_modeling")
    lines = MMapIndexedDataset(str(place / "train"))
    symbols = np.array(task.dictionary.symbols)
    texts = (" ".join(symbols[lines[n].numpy()[:-1]]) for n in range(len(lines)))
    records = (json.dumps({"input0": text, "label": 0.5}) for text in texts)
    (place / "train.jsonl").write_text("\n".join(records))


def _speech_folder(folder: Path, rows: int) -> Path:
    """Return clips of one to three seconds, with letters, units and features."""
    place, rng = folder / f"speech-{rows}", np.random.default_rng(rows)
    if place.exists():
        return place
    place.mkdir()
    clips, letters, units = [str(place)], [], []
    features = ["id\taudio\tn_frames\ttgt_text"]
    for row, size in enumerate(rng.integers(RATE, 3 * RATE, rows).tolist()):
        soundfile.write(place / f"{row}.wav", rng.uniform(-0.5, 0.5, size), RATE)
        frames = size * FRAME_RATE // RATE
        np.save(place / f"{row}.npy", rng.random((frames, 80), np.float32))
        clips.append(f"{row}.wav\t{size}")
        letters.append(" ".join(rng.choice([*"ABC|"], size // 1000)))
        units.append(" ".join(rng.choice([*"012"], size * UNIT_RATE // RATE)))
        features.append(f"{row}\t{place / str(row)}.npy\t{frames}\t{letters[-1]}")
    (place / "features").mkdir()
    files = {
        "train.tsv": clips,
        "train.ltr": letters,
        "train.km": units,
        "dict.ltr.txt": [f"{letter} 1" for letter in "ABC|"],
        "dict.km.txt": [f"{unit} 1" for unit in "012"],
        "features/train.tsv": features,
        "features/dict.txt": [f"{letter} 1" for letter in "ABC|"],
        "features/config.yaml": ["input_feat_per_channel: 80"],
    }
    for name, lines in files.items():
        (place / name).write_text("\n".join([*lines, ""]))
    return place


def _loaded(place: Path, name: str, flags: str, node: dict[str, str] | None) -> Any:
    recipe = {"recipe": str(place / "case.yaml")} if node else {}
    (place / "case.yaml").write_text(json.dumps({"train": node}))
    if name.endswith("hubert_pretraining"):  # It has only hydra's settings.
        labels = {"labels": ["km"], "label_rate": UNIT_RATE, "label_dir": str(place)}
        settings = {"_name": name, "data": str(place), **labels, **recipe}
        task = tasks.setup_task(OmegaConf.create(settings))
    else:
        given = [*flags.split(), *(f"--recipe={path}" for path in recipe.values())]
        task = tasks.setup_task(setups.config_of(place, "--task", name, *given).task)
    task.load_dataset("train")
    return task


def _feeds(
    place: Path, name: str, flags: str, node: dict[str, str] | None, max_tokens: int
) -> Feeds:
    stock = _loaded(place, name, flags, None)
    ours = _loaded(place, f"ext_{name}", flags, node)
    feeds = by_each_interface(ours, ours.dataset("train"), max_tokens)
    return by_task(stock, stock.dataset("train"), max_tokens), feeds


def _text(name: str, flags: str, has_recipe: bool, folder: Path, rows: int) -> Feeds:
    place = _text_folder(folder, rows)
    node = {"binarized": "."} if has_recipe else None
    return _feeds(place, name, flags, node, setups.MAX_TOKENS)


def _classes(folder: Path, rows: int) -> Feeds:
    place = _text_folder(folder, rows)
    _write_table(place)
    shutil.copy(place / "dict.txt", place / "label")
    flags = "--arch roberta --num-classes 1 --regression-target "
    flags += "--criterion sentence_prediction"
    node = {"records": "train.jsonl"}
    return _feeds(place, "sentence_prediction", flags, node, setups.MAX_TOKENS)


def _speech(name: str, flags: str, folder: Path, rows: int) -> Feeds:
    place, seconds = _speech_folder(folder, rows), 40
    if name == "speech_to_text":
        place, max_tokens = place / "features", seconds * FRAME_RATE
    else:
        max_tokens = seconds * RATE
    return _feeds(place, name, flags, {"task": "."}, max_tokens)


TRANSLATION = "--arch lstm -s de -t en"
LM, BLOCKS = "--arch lstm_lm", "--tokens-per-sample 512 --sample-break-mode complete"
CASES = [
    Case("Translation", 40_000, partial(_text, "translation", TRANSLATION, True)),
    Case(
        "Translation with no recipe",
        40_000,
        partial(_text, "translation", TRANSLATION, False),
    ),
    Case("Language model", 200_000, partial(_text, "language_modeling", LM, True)),
    Case(
        "Language model with no recipe",
        200_000,
        partial(_text, "language_modeling", LM, False),
    ),
    Case(
        "Masked LM",
        40_000,
        partial(_text, "masked_lm", f"--arch roberta {BLOCKS}", True),
    ),
    Case(
        "Denoising",
        40_000,
        partial(_text, "denoising", f"--arch bart_base {BLOCKS} {DENOISING}", True),
    ),
    Case("Classifier", 40_000, _classes),
    Case("wav2vec", 1000, partial(_speech, "audio_pretraining", "--arch wav2vec2")),
    Case(
        "CTC",
        1000,
        partial(_speech, "audio_finetuning", "--arch wav2vec_ctc --labels ltr"),
    ),
    Case("HuBERT", 1000, partial(_speech, "hubert_pretraining", "")),
    Case(
        "Speech to text",
        1000,
        partial(_speech, "speech_to_text", "--arch s2t_transformer"),
    ),
]
