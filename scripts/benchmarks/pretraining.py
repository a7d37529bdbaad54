"""Feeding masked LM and denoising, through the epoch iterator, on one core."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from fairseq import tasks

from fairseq_ext.core.indexed import IndexedWriter

from . import setups

LINES = 200_000
#: Stock is timed for this long in each turn; we, on whole epochs.
STOCK_SECONDS = 0.7
_MASKED_LM = "--arch roberta"
#: The noise that mBART was trained with.
_DENOISING = (
    "--arch bart_base --mask 0.35 --mask-length span-poisson --poisson-lambda 3.5 "
    "--replace-length 1 --mask-random 0.1 --permute-sentences 1 --rotate 0"
)
_SHAPES = {"blocks of 512": "complete", "sentences": "eos"}


def _corpus(folder: Path, lines: int, has_pieces: bool) -> Path:
    """Write lines of about 25 tokens. With pieces, two in three begin a word."""
    folder.mkdir(parents=True)
    marks = ["▁" if has_pieces and n % 3 else "" for n in range(setups.WORDS - 5)]
    symbols = "".join(f"{mark}w{n} 1\n" for n, mark in enumerate(marks))
    (folder / "dict.txt").write_text(symbols, "utf-8")
    rng = np.random.default_rng(0)
    lengths = 2 + rng.gamma(3, 23 / 3, lines).astype(np.int64)
    ids = rng.integers(4, setups.WORDS - 1, lengths.sum())
    ids[lengths.cumsum() - 1] = 2
    with IndexedWriter(folder / "train", setups.WORDS) as writer:
        writer.write(ids, lengths)
    (folder / "recipe.yaml").write_text("train: {binarized: .}")
    # Stock asks for a model, though it only looks for the mark of a word's start.
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b"]),
        model_prefix=str(folder / "spm"),
        model_type="char",
        minloglevel=2,
    )
    return folder


def load(folder: Path, flags: str, *splits: str) -> tuple[Any, Any]:
    """Return the config and the task for some flags of ``fairseq-train``."""
    cfg = setups.config_of(folder, *flags.split())
    task = tasks.setup_task(cfg.task)
    if cfg.task._name == "masked_lm":
        task.args = cfg.bpe  # Stock reads it for whole words, but never sets it.
    for split in splits:
        task.load_dataset(split)
    return cfg, task


def _tokens_per_second(task: Any, seconds: float = np.inf) -> float:
    epochs = task.get_batch_iterator(
        task.dataset("train"), max_tokens=setups.MAX_TOKENS, disable_iterator_cache=True
    )
    batches = epochs.next_epoch_itr()
    start, tokens = time.process_time(), 0
    for batch in batches:
        tokens += batch["ntokens"]
        if time.process_time() - start > seconds:
            break
    return tokens / (time.process_time() - start)


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    turns, seconds = (3, STOCK_SECONDS) if scale >= 0.01 else (1, 0.01)
    for whole in (False, True):
        data = _corpus(folder / f"pretraining-{whole}", int(LINES * scale), whole)
        bpe = f"--bpe sentencepiece --sentencepiece-model {data}/spm.model" * whole
        for work, name, flags in (
            ("Masked LM", "masked_lm", _MASKED_LM + " --mask-whole-words" * whole),
            ("Denoising", "denoising", _DENOISING),
        ):
            for shape, mode in _SHAPES.items():
                both = f"{flags} --tokens-per-sample 512 --sample-break-mode {mode}"
                _, stock = load(data, f"{both} --task {name} {bpe}", "train")
                recipe = f"--recipe {data}/recipe.yaml"
                _, ours = load(data, f"{both} --task ext_{name} {recipe}", "train")
                # In turns, so that a change in the machine's speed falls on both.
                runs = [
                    (_tokens_per_second(stock, seconds), _tokens_per_second(ours))
                    for _ in range(turns)
                ]
                slow, fast = map(statistics.median, zip(*runs, strict=True))
                yield (
                    f"{work}, {shape}{', whole words' * whole}",
                    f"{slow:,.0f} tokens/s",
                    f"{fast:,.0f} tokens/s",
                    f"{fast / slow:.1f}x",
                )
