"""The same tiny model on the same mix, trained by stock fairseq and with a recipe.

The mix is one that stock can make: NTREX three times, Multi30k and Tatoeba once. Both
sides run whole epochs, so they see the very same tokens.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from . import commands, real, setups

EPOCHS = 3
MODEL = (
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 "
    "--decoder-embed-dim 32 --encoder-ffn-embed-dim 64 --decoder-ffn-embed-dim 64 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2 --optimizer adam "
    "--lr 5e-3 --max-tokens 1000 --cpu --num-workers 0 --log-format json"
)
FIGURES = {
    "validation loss, bits": "{:.3f}",
    "BLEU": "{:.1f}",
    "training time, s": "{:.0f}",
    "updates": "{:,.0f}",
}


def _train(
    dest: Path, flags: list[object], name: str, seed: int, epochs: int
) -> list[float]:
    model = dest / f"{name}{seed}"
    run = ["--seed", seed, "--max-epoch", epochs, "--save-dir", model]
    log = commands.output_of("fairseq-train", dest, *flags, *shlex.split(MODEL), *run)
    valid = json.loads(re.findall(r"\| valid \| (\{.*)", log)[-1])
    # Both are decoded by the stock task.
    decoded = commands.output_of(
        *("fairseq-generate", dest, "--path", model / "checkpoint_last.pt"),
        *shlex.split(
            "--gen-subset valid --beam 1 --max-len-b 60 --cpu --quiet --scoring "
            "sacrebleu --post-process sentencepiece --required-batch-size-multiple 1"
        ),
    )
    return [
        float(valid["valid_loss"]),
        float(re.findall(r"BLEU = ([\d.]+)", decoded)[-1]),
        float(re.findall(r"done training in ([\d.]+)", log)[-1]),
        float(valid["valid_num_updates"]),
    ]


def run(folder: Path, scale: float, data: Path) -> Iterator[setups.Row]:
    pieces, seeds = (2000, (1, 2, 3)) if scale >= 0.1 else (40, (1,))
    dest = real.binarize(folder, data, ["ntrex", "multi30k", "tatoeba"], pieces)
    ratios = {"train": 3, "train1": 1, "train2": 1}
    corpora = {s: {"binarized": ".", "split": s, "ratio": r} for s, r in ratios.items()}
    (dest / "mix.yaml").write_text(json.dumps({"train": {"corpora": corpora}}))
    sides: dict[str, list[object]] = {
        "stock": ["--task", "translation", "--upsample-primary", 3],
        "ours": [
            *("--task", "ext_translation", "--recipe", dest / "mix.yaml"),
            *("--user-dir", commands.USER_DIR),
        ],
    }
    epochs = max(1, round(EPOCHS * scale))
    runs = [
        [_train(dest, flags, name, seed, epochs) for name, flags in sides.items()]
        for seed in seeds
    ]
    for at, (name, form) in enumerate(FIGURES.items()):
        stock, ours = (
            setups.mean_and_each([both[side][at] for both in runs], form)
            for side in (0, 1)
        )
        yield f"After {epochs} epochs, mean (each seed): {name}", stock, ours, ""
