"""Finding the files of a path with ``{pair}``, which may be stored in either order."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.formats.streams import COMPRESSED_SUFFIXES, matching_files
from fairseq_ext.recipe.nodes.kinds import Node, TextNode
from fairseq_ext.recipe.nodes.values import Pair
from fairseq_ext.recipe.nodes.yaml_reader import PLACEHOLDER


class Found(NamedTuple):
    path: Path
    #: Whether its ``{pair}`` has the target language first.
    is_reversed: bool


def filled(text: str, pair: Pair) -> str:
    """Return text with a direction's languages in place of the placeholders."""
    values = {"pair": "-".join(pair), "source": pair[0], "target": pair[1]}
    return PLACEHOLDER.sub(lambda found: values[found[1]], text)


def find_paths(node: Node, path: Path, recipe_folder: Path) -> list[Found]:
    """Fill in a path. If neither order exists, opening the corpus will say so."""
    # The names of the folders above the recipe are no placeholders.
    start = recipe_folder if path.is_relative_to(recipe_folder) else Path(path.anchor)
    typed, pair = str(path.relative_to(start)), node.pair
    placeholder = PLACEHOLDER.search(typed)
    # A file may really have such a name.
    if not placeholder or glob.glob(f"{glob.escape(str(path))}*"):
        return [Found(path, is_reversed=False)]
    if pair is None:
        raise ValueError(
            f"{node.context}: its path has {placeholder[0]}, so it needs a `pair` or "
            "`pairs` of its own"
        )
    forward, backward = "-".join(pair), "-".join(pair[::-1])
    own = start / filled(typed, pair)
    other = start / filled(typed.replace("{pair}", backward), pair)

    def in_any_order(match: Path) -> str:
        return str(match).replace(forward, "{pair}").replace(backward, "{pair}")

    matches = _matches(node, own, pair[0])
    names = set(map(in_any_order, matches))
    # What exists in both orders is one corpus, and is read in its own order alone.
    turned = [m for m in _matches(node, other, pair[0]) if in_any_order(m) not in names]
    if not turned:
        return [Found(own, is_reversed=False)]
    if not matches:
        return [Found(other, is_reversed=True)]
    # A target's file without its source's is listed too, so that it is noticed.
    found = {Found(m, False) for m in (*matches, *_matches(node, own, pair[1]))}
    found |= {Found(match, is_reversed=True) for match in turned}
    # Both directions get one order of rows, so that a slice holds out the same ones.
    return sorted(found, key=lambda each: (in_any_order(each.path), each))


def _matches(node: Node, path: Path, language: str) -> list[Path]:
    """Return what exists of a path or a glob. A prefix of text stays a prefix."""
    suffixes = [""]
    if isinstance(node, TextNode) and not isinstance(node.paths, dict):
        suffixes = [f".{language}{end}" for end in ("", *COMPRESSED_SUFFIXES)]
    found = []
    for suffix in suffixes:
        name = f"{path}{suffix}"
        if Path(name).exists():
            found.append(path)
        elif glob.has_magic(name):
            files = matching_files(Path(name))
            found += [Path(str(file).removesuffix(suffix)) for file in files]
    return found
