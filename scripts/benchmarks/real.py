"""Real corpora, binarized for stock fairseq and for recipes alike."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from fairseq_ext import TextDataset

from . import commands


def binarize(folder: Path, data: Path, names: list[str], pieces: int | None) -> Path:
    """Return a data folder with the corpora as train, train1 and so on."""
    dest = folder / f"{'+'.join(names)}-{pieces}"
    dest.mkdir()
    tokenizer = str(dest / "spm.model") if pieces else "space"
    corpora = {name: {"text": f"{data}/{name}_de-en/train"} for name in names}
    recipe = dest / "text.yaml"
    recipe.write_text(
        json.dumps({"tokenizer": tokenizer, "train": {"corpora": corpora}})
    )
    commands.make_vocab(recipe, *(["--sentencepiece", pieces] if pieces else []))
    splits = {f"train{n or ''}": f"{name}_de-en/train" for n, name in enumerate(names)}
    for split, prefix in {**splits, "valid": "multi30k_de-en/valid"}.items():
        for language in ("de", "en"):
            path = data / f"{prefix}.{language}"
            rows = TextDataset(path, dest / "dict.en.txt", tokenizer=tokenizer)
            for suffix in (".bin", ".idx"):
                shutil.copy(
                    f"{rows.prefix}{suffix}", dest / f"{split}.de-en.{language}{suffix}"
                )
    return dest
