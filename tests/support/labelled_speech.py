"""Folders of audio with transcripts and HuBERT units, and tiny models for them."""

from pathlib import Path

import fairseq
import numpy as np
import soundfile
from fairseq import tasks
from omegaconf import OmegaConf

UNITS, LABEL_RATE = 10, 400  # The tiny models step by 40 samples.
CTC = "--labels ltr --criterion ctc --arch wav2vec_ctc"


def examples():
    """Return fairseq's own `examples` folder, from a wheel or a clone."""
    package = Path(fairseq.__file__).parent
    return next(
        p for p in (package / "examples", package.parent / "examples") if p.is_dir()
    )


def write_dictionary(path, symbols):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("".join(f"{symbol} 1\n" for symbol in symbols), encoding="utf-8")


def write_clips(folder, sizes, *, letters="ABC", units=range(UNITS), split="train"):
    """Write a split of clips with these sizes, and return its lines by extension."""
    folder.mkdir(exist_ok=True, parents=True)
    rng = np.random.default_rng([len(sizes), *folder.name.encode(), *split.encode()])
    lines = {"tsv": [str(folder)], "ltr": [], "km": []}
    for row, size in enumerate(sizes):
        name = f"{row}{split}.wav"
        soundfile.write(
            folder / name, np.sin(np.arange(size) * rng.random()) / 2, 16_000
        )
        words = [rng.choice([*letters], rng.integers(1, 4)) for _ in range(1 + row % 3)]
        frames = rng.choice(units, size * LABEL_RATE // 16_000)
        lines["tsv"].append(f"{name}\t{size}")
        lines["ltr"].append(" ".join(" ".join([*word, "|"]) for word in words))
        lines["km"].append(" ".join(map(str, frames)))
    for kind, content in lines.items():
        (folder / f"{split}.{kind}").write_text("\n".join([*content, ""]), "utf-8")
    return lines


def write_folder(folder, rows, *, letters="ABC", units=range(UNITS), held_out=4):
    """Write a whole folder as fairseq's READMEs do, and return its training lines."""
    sizes = np.random.default_rng(rows).integers(1600, 4000, rows + held_out).tolist()
    write_clips(folder, sizes[rows:], letters=letters, units=units, split="valid")
    write_dictionary(folder / "dict.ltr.txt", ["|", *letters])
    write_dictionary(folder / "dict.km.txt", range(UNITS))
    return write_clips(folder, sizes[:rows], letters=letters, units=units)


def hubert_task(name, folder, **options):
    """Set up a HuBERT task from its settings, as hydra does."""
    settings = {"labels": ["km"], "label_rate": LABEL_RATE, **options}
    return tasks.setup_task(
        OmegaConf.create({"_name": name, "data": str(folder), **settings})
    )
