"""Putting a recipe's new tags in the spare slots of dictionaries that exist."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.formats.dictionary import dictionary_file, load_dictionary
from fairseq_ext.recipe.nodes import Pair, Recipe
from fairseq_ext.recipe.tags import languages_of
from fairseq_ext.recipe.vocabulary import tags_of

_SPARE = re.compile(r"madeupword\d+")


class Extended(NamedTuple):
    """A dictionary's new file, and the tags that it has gained."""

    content: bytes
    tags: list[str]


def extended_dictionaries(
    recipe: Recipe, folder: Path, names: Sequence[str], pair: Pair | None
) -> dict[Path, Extended]:
    """Return the files to write. ``names`` are those of a task with no languages."""
    origins = _by_language(recipe, folder, pair) if pair else {}
    origins |= {folder / name: folder / name for name in names}
    found = {path: _extended(path, recipe, pair) for path in set(origins.values())}
    return {
        path: found[origin]
        for path, origin in origins.items()
        if found[origin].tags or path != origin
    }


def _by_language(recipe: Recipe, folder: Path, pair: Pair) -> dict[Path, Path]:
    """Return each dictionary with the one that it starts from: itself, unless new."""
    origins: dict[Path, Path] = {}
    for side in (0, 1):
        paths = [
            folder / f"dict.{own}.txt" for own in languages_of(recipe, pair, [side])
        ]
        present = [path for path in paths if path.exists()] or _joined(folder, paths[0])
        for path in paths:
            origin = path if path.exists() else present[0]
            if origins.setdefault(path, origin).read_bytes() != origin.read_bytes():
                raise ValueError(
                    f"{path} is missing, and its language is on both sides, whose "
                    "dictionaries differ. Keep each language on its own side"
                )
    # The copies for languages that this recipe lacks must stay equal to the others.
    contents = {origin.read_bytes() for origin in origins.values()}
    copies = (own for own in folder.glob("dict.*.txt") if own.read_bytes() in contents)
    return {path: path for path in sorted(copies)} | origins


def _joined(folder: Path, wanted: Path) -> list[Path]:
    """Return the folder's dictionaries, if all its languages share one."""
    paths = sorted(folder.glob("dict.*.txt"))
    if len({path.read_bytes() for path in paths}) != 1:
        raise FileNotFoundError(
            f"{wanted} does not exist, and {folder} has no joined dictionary. Give the "
            "model's data folder as --dest, and its languages as -s and -t"
        )
    return paths


def _extended(path: Path, recipe: Recipe, pair: Pair | None) -> Extended:
    dictionary = load_dictionary(path)
    tags = [tag for tag in tags_of(recipe, pair, dictionary) if tag not in dictionary]
    slots = [
        n for n, symbol in enumerate(dictionary.symbols) if _SPARE.fullmatch(symbol)
    ]
    if len(slots) < len(tags):
        raise ValueError(
            f"{path} has {len(slots)} spare slots, but the recipe has {len(tags)} new "
            f"tags: {' '.join(tags)}. `fairseq-ext adopt` adds rows to a model and its "
            "dictionaries"
        )
    for slot, tag in zip(slots, tags, strict=False):
        dictionary.symbols[slot] = tag
    return Extended(dictionary_file(dictionary), tags)
