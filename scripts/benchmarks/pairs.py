"""Generated pairs of sentences as raw text, and a task that reads them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.ragged import offsets_of

from . import setups


def write_dictionary(folder: Path, size: int) -> pa.Array:
    """Write ``dict.de.txt`` and ``dict.en.txt``, and return their words."""
    words = [f"w{number:x}" + "äe"[: number % 3] for number in range(size - 4)]
    folder.mkdir(parents=True, exist_ok=True)
    for language in ("de", "en"):
        entries = "".join(f"{word} 1\n" for word in words)
        (folder / f"dict.{language}.txt").write_text(entries, encoding="utf-8")
    return pa.array(words)


def sentences(words: pa.Array, rows: int, seed: int, longest: int = 49) -> pa.Array:
    """Return rows of words whose frequencies fall with their rank, as in real text."""
    rng = np.random.default_rng(seed)
    offsets = offsets_of(rng.integers(1, longest, rows, endpoint=True))
    picks = (len(words) ** rng.random(offsets[-1])).astype(np.int64) - 1
    return pc.binary_join(pa.ListArray.from_arrays(offsets, words.take(picks)), " ")


def as_lines(*parts: pa.Array | str) -> bytes:
    """Return a line for each row, made of the parts side by side."""
    lines = pc.binary_join_element_wise(*parts, "\n", "")
    whole = pa.ListArray.from_arrays([0, len(lines)], lines)
    return pc.binary_join(whole, "")[0].as_buffer().to_pybytes()


def write_recipe(folder: Path, node: dict[str, Any], name: str = "mix") -> Path:
    recipe = folder / f"{name}.yaml"
    recipe.write_text(json.dumps({"train": node}))
    return recipe


def loaded(recipe: Path) -> Any:
    """Return ext_translation with the recipe loaded. Its folder is the data folder."""
    flags = ["--task", "ext_translation", "-s", "de", "-t", "en", "--recipe", recipe]
    task = setups.task_of(recipe.parent, *flags)
    task.load_dataset("train")
    return task


def rows_of(recipe: Path) -> int:
    return len(loaded(recipe).dataset("train"))
