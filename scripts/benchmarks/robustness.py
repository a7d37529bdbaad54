"""A small model trained on Multi30k with and without noise, and scored on both.

The noisy test sets are made here, not by the package, so that a model is not scored on
the very noise that it was trained on. The models train at the same time, one a core,
and on the GPU if there is one.
"""

from __future__ import annotations

import json
import os
import random
import re
import shlex
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import sacrebleu

from . import commands, setups

UPDATES, SEEDS, PIECES = 3000, (1, 2, 3), 3000
#: The settings that docs/augmenting.md suggests.
NOISE = {
    "augment": [{"upper_case": 0.07}, {"typos": {"p": 0.03, "words": 0.15}}],
    "map": [{"join": {"p": 0.05, "rows": [2, 2]}}],
}
MODEL = (
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 128 "
    "--decoder-embed-dim 128 --encoder-ffn-embed-dim 256 --decoder-ffn-embed-dim 256 "
    "--encoder-attention-heads 4 --decoder-attention-heads 4 --share-all-embeddings "
    "--encoder-normalize-before --decoder-normalize-before --dropout 0 "
    "--optimizer adam --adam-betas (0.9,0.98) --lr 5e-3 --max-tokens 1000 "
    "--lr-scheduler polynomial_decay --disable-validation --no-epoch-checkpoints "
    "--save-interval 1000 --distributed-world-size 1"
)
MISTYPED_WORDS = 0.15

Pairs = list[tuple[str, str]]


def _mistyped(word: str, rng: random.Random) -> str:
    """Swap, drop or double a letter of the word, or most often leave it alone."""
    if len(word) < 3 or rng.random() >= MISTYPED_WORDS:
        return word
    at = rng.randrange(len(word) - 1)
    letter, following = word[at], word[at + 1]
    typed = rng.choice([following + letter, following, letter + letter + following])
    return word[:at] + typed + word[at + 2 :]


def _test_sets(prefix: Path) -> dict[str, Pairs]:
    german, english = (
        prefix.with_suffix(suffix).read_text(encoding="utf-8").splitlines()
        for suffix in (".de", ".en")
    )
    clean, rng = list(zip(german, english, strict=True)), random.Random(1)
    return {
        "clean text": clean,
        "capitals": [(source.upper(), target.upper()) for source, target in clean],
        "typos": [
            (" ".join(_mistyped(word, rng) for word in source.split()), target)
            for source, target in clean
        ],
        "two sentences at once": [
            (f"{first[0]} {second[0]}", f"{first[1]} {second[1]}")
            for first, second in zip(clean[::2], clean[1::2], strict=False)
        ],
    }


def _prepare(
    folder: Path, train: dict[str, Any], tests: dict[str, Pairs], pieces: int
) -> None:
    """Write a recipe whose test split is all the test sets, and its dictionaries."""
    folder.mkdir(parents=True)
    sources = "".join(f"{source}\n" for rows in tests.values() for source, _ in rows)
    (folder / "test.de").write_text(sources, encoding="utf-8")
    recipe = {"tokenizer": "spm.model", "train": train, "test": {"text": "test"}}
    (folder / "mix.yaml").write_text(json.dumps(recipe))
    flags = ["--sentencepiece", pieces, "--sentencepiece-type", "bpe"]
    commands.make_vocab(folder / "mix.yaml", *flags)


def _scores(
    folder: Path, tests: dict[str, Pairs], seed: int, updates: int
) -> dict[str, float]:
    """Train one model, and return its BLEU on each test set."""
    task = [
        *(folder, "--user-dir", commands.USER_DIR, "--task", "ext_translation"),
        *("--recipe", folder / "mix.yaml", "-s", "de", "-t", "en", "--num-workers", 0),
    ]
    model = folder / f"model{seed}"
    run = ["--seed", seed, "--max-update", updates, "--save-dir", model]
    run += ["--warmup-updates", updates // 10, "--total-num-update", updates]
    commands.output_of("fairseq-train", *task, *shlex.split(MODEL), *run)
    decoded = commands.output_of(
        *("fairseq-generate", *task, "--path", model / "checkpoint_last.pt"),
        *shlex.split("--beam 1 --max-len-a 2 --max-len-b 10 --max-tokens 20000"),
    )
    by_line = dict(re.findall(r"^D-(\d+)\t\S+\t(.*)", decoded, re.M))
    translations = (by_line[str(line)] for line in range(len(by_line)))
    return {
        name: sacrebleu.corpus_bleu(
            [next(translations) for _ in rows], [[target for _, target in rows]]
        ).score
        for name, rows in tests.items()
    }


def run(folder: Path, scale: float, data: Path) -> Iterator[setups.Row]:
    updates = max(2, round(UPDATES * scale))
    seeds, pieces = (SEEDS, PIECES) if scale >= 0.1 else (SEEDS[:1], 40)
    tests = _test_sets(data / "multi30k_de-en/test")
    text = {"text": f"{data}/multi30k_de-en/train"}
    plain, noisy = folder / "robustness/plain", folder / "robustness/noisy"
    _prepare(plain, text, tests, pieces)
    _prepare(noisy, {**text, **NOISE}, tests, pieces)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = [
            [pool.submit(_scores, place, tests, seed, updates) for seed in seeds]
            for place in (plain, noisy)
        ]
    for name in tests:
        without, with_noise = ([run.result()[name] for run in side] for side in runs)
        yield (
            f"BLEU on {name}, mean (each seed); in place of stock: without noise",
            setups.mean_and_each(without, "{:.1f}"),
            setups.mean_and_each(with_noise, "{:.1f}"),
            f"{statistics.mean(with_noise) - statistics.mean(without):+.1f}",
        )
