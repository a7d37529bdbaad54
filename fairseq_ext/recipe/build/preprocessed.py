"""The corpora in a folder that ``fairseq-preprocess`` wrote."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.datasets.foreign.layouts import first_difference
from fairseq_ext.datasets.sources.binarized import BinarizedDataset
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.build.schema import Schema
from fairseq_ext.recipe.nodes import Pair

_CHECKED_TOKENS = 1 << 16
_recent: dict[bytes, Dictionary] = {}


def find_prefix(
    folder: Path, split: str, pair: Pair | None, side: int = 0
) -> Path | None:
    """Return the prefix of a split's files, in either direction of the pair."""
    names = [split]
    if pair is not None:
        names = [f"{split}.{a}-{b}.{pair[side]}" for a, b in (pair, pair[::-1])]
    for name in names:
        if (folder / f"{name}.idx").exists() or (folder / f"{name}.bin").exists():
            return folder / name
    return None


def dictionary_path(folder: Path, pair: Pair | None, side: int = 0) -> Path:
    return folder / (f"dict.{pair[side]}.txt" if pair else "dict.txt")


def _dictionary_at(path: Path) -> Dictionary:
    """Load a dictionary, unless it is a copy of a recent one: corpora share theirs."""
    content = path.read_bytes()
    if content not in _recent:
        if len(_recent) >= 4:
            _recent.clear()
        _recent[content] = load_dictionary(path)
    return _recent[content]


def open_side(
    schema: Schema, field: str, prefix: Path, dictionary_file: Path, *, remap: bool
) -> BinarizedDataset:
    """Open one side of a corpus, making sure that its ids mean what the task's do."""
    dataset = BinarizedDataset(f"{prefix}.idx")
    ours, name = schema.dictionary(field), schema.dictionary_name(field)
    if not dictionary_file.is_file():
        raise FileNotFoundError(
            f"{dictionary_file} does not exist, so there is no telling what the ids in "
            f"{prefix}.bin mean. Copy in the dictionary that it was binarized with"
        )
    theirs = _dictionary_at(dictionary_file)
    highest = int(dataset.file.tokens[:_CHECKED_TOKENS].max(initial=0))
    if highest >= len(theirs):
        raise ValueError(
            f"{prefix}.bin holds the id {highest}, but {dictionary_file} has only "
            f"{len(theirs)} symbols. It was binarized with another dictionary"
        )
    at = first_difference(ours, theirs)
    if at is None:
        return dataset
    if remap:
        table = np.array([ours.index(symbol) for symbol in theirs.symbols])
        # By name, an overwritten </s> would take the place of the one that ends rows.
        table[: ours.nspecial] = range(ours.nspecial)
        return BinarizedDataset(f"{prefix}.idx", remap=table)
    found = repr(ours[at]) if at < len(ours) else "missing"
    raise ValueError(
        f"it was binarized with the dictionary {dictionary_file}, which is not the "
        f"task's {name}: id {at} is {theirs[at]!r} in the first and {found} in the "
        "second. Binarize it with the task's dictionary, or add `remap: true`"
    )


def missing(
    folder: Path, split: str, pair: Pair | None, side: int
) -> FileNotFoundError:
    name = f"{split}.{pair[0]}-{pair[1]}.{pair[side]}" if pair else split
    if not folder.is_dir():
        return FileNotFoundError(
            f"the folder {folder} does not exist. Paths are relative to the recipe"
        )
    present = sorted(n[:-4] for n in os.listdir(folder) if n.endswith(".idx"))
    return FileNotFoundError(
        f"{folder / name}.idx does not exist; the folder has "
        f"{', '.join(present[:12]) or 'no .idx file'}. Check the path, `split` "
        "and `pair`"
    )
