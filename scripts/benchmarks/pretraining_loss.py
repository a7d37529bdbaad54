"""A small RoBERTa and a small BART, trained with the stock task's noise and with ours.

For a seed, both sides start from the same weights and take the same number of updates.
Every model is scored on the same batches, which the stock task makes.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fairseq_ext import TextDataset
from fairseq_ext.cli import vocab

from . import pretraining, setups

_BOTH = (
    "--tokens-per-sample 32 --sample-break-mode none --dropout 0 --attention-dropout 0 "
    "--encoder-layers 1 --encoder-embed-dim 48 --encoder-ffn-embed-dim 96 "
    "--encoder-attention-heads 2"
)
#: For each model, its task, its updates and its flags.
MODELS = {
    "RoBERTa": ("masked_lm", 2000, "--arch roberta --criterion masked_lm"),
    "BART": (
        "denoising",
        1000,
        "--arch bart_base --decoder-layers 1 --decoder-attention-heads 2 --mask 0.3 "
        "--mask-length span-poisson --poisson-lambda 3.5 --replace-length 1 "
        "--mask-random 0.1 --rotate 0",
    ),
}
MAX_TOKENS, LEARNING_RATE = 768, 5e-3


def _binarized(dest: Path, corpus: Path, pieces: int) -> Path:
    dest.mkdir()
    recipe = dest / "text.yaml"
    recipe.write_text(f"tokenizer: spm.model\ntrain: {{text: {corpus}/train.en}}")
    flags = f"--recipe {recipe} --dest {dest} --sentencepiece {pieces}"
    with contextlib.redirect_stdout(None):
        vocab.main([*flags.split(), "--task", "ext_masked_lm"])
    model = str(dest / "spm.model")
    for split in ("train", "valid"):
        rows = TextDataset(corpus / f"{split}.en", dest / "dict.txt", tokenizer=model)
        for suffix in (".bin", ".idx"):
            shutil.copy(f"{rows.prefix}{suffix}", dest / f"{split}{suffix}")
    (dest / "recipe.yaml").write_text("train: {binarized: .}")
    return dest


def _epochs(task: Any, split: str, seed: int) -> Any:
    return task.get_batch_iterator(
        task.dataset(split), max_tokens=MAX_TOKENS, seed=seed
    )


def _trained_loss(cfg: Any, task: Any, updates: int, held_out: list[Any]) -> float:
    """Train a model, and return its loss on ``held_out``, in bits a token."""
    torch.manual_seed(cfg.common.seed)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, (0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / updates, 1 - step / updates)
    )
    epochs = _epochs(task, "train", cfg.common.seed)
    endless = (batch for _ in itertools.count() for batch in epochs.next_epoch_itr())
    for batch in itertools.islice(endless, updates):
        loss, size, _ = criterion(model, batch)
        optimizer.zero_grad()
        (loss / max(size, 1)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        losses, sizes, _ = zip(*(criterion(model, b) for b in held_out), strict=True)
    return float(sum(losses) / sum(sizes)) / math.log(2)


def run(folder: Path, scale: float, data: Path) -> Iterator[setups.Row]:
    pieces, seeds = (500, (1, 2, 3)) if scale >= 0.1 else (40, (1,))
    dest = _binarized(folder / "pretraining_loss", data / "wikitext2_en", pieces)
    for model, (name, most, flags) in MODELS.items():
        updates = max(1, round(most * scale))
        sides = (
            f"--task {name} --bpe sentencepiece --sentencepiece-model {dest}/spm.model",
            f"--task ext_{name} --recipe {dest}/recipe.yaml",
        )
        _, stock = pretraining.load(dest, f"{flags} {_BOTH} {sides[0]}", "valid")
        torch.manual_seed(0)  # Stock's denoising draws from this generator.
        held_out = list(_epochs(stock, "valid", 1).next_epoch_itr())
        cells = []
        for side in sides:
            lines = (f"{flags} {_BOTH} {side} --seed {seed}" for seed in seeds)
            runs = (pretraining.load(dest, line, "train") for line in lines)
            losses = [_trained_loss(*own, updates, held_out) for own in runs]
            cells.append(setups.mean_and_each(losses, "{:.3f}"))
        work = f"{model} after {updates:,} updates, mean (each seed): validation loss"
        yield f"{work}, bits", cells[0], cells[1], ""
