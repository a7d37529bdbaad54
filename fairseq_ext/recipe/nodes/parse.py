"""From a recipe file to checked nodes. No data is read and no code is run."""

from __future__ import annotations

import graphlib
import os
import re
from pathlib import Path
from typing import Any

from fairseq_ext.core.files import PathLike
from fairseq_ext.recipe.nodes.keys import ANY_NODE, BY_KIND, INHERITED, read_tokenizer
from fairseq_ext.recipe.nodes.schedules import check_schedules
from fairseq_ext.recipe.nodes.tree import SPLIT_KINDS, Node, Recipe, split_kind
from fairseq_ext.recipe.nodes.yaml_reader import Value, read_document, suggestion

RECIPE_VERSION = 1
_TOP_KEYS = ("version", "tokenizer", "language_tags")
_NODE_KEYS = list(
    {
        **dict.fromkeys(BY_KIND),
        **ANY_NODE,
        **{k: 0 for r in BY_KIND.values() for k in r},
    }
)
WEIGHT_KEYS = ("weight_by", "temperature", "max_passes", "epoch_size", "adapt")


def load_recipe(path: PathLike) -> Recipe:
    """Read and check a recipe. Every error gives the file and the line."""
    document = read_document(Path(os.path.abspath(path)))
    entries = document.entries()
    version = entries.pop("version", None)
    if version is not None and version.number() != RECIPE_VERSION:
        raise version.error(
            f"this release reads recipes of version {RECIPE_VERSION}, not "
            f"{version.text()}. Upgrade fairseq-ext"
        )
    inherited = {}
    if "tokenizer" in entries:
        inherited["tokenizer"] = read_tokenizer(entries.pop("tokenizer"))
    tags = entries.pop("language_tags", None)
    choices = ("source", "target", "m2m", "mbart")
    sides = [side.choice(choices) for side in tags.items()] if tags else []
    if tags and len(sides) > 1 and set(sides) - {"source", "target"}:
        raise tags.error("`m2m` and `mbart` are whole layouts, so each stands alone")
    if tags and len(set(sides)) < len(sides):
        raise tags.error("`language_tags` names a side twice")
    for name, value in entries.items():
        if split_kind(name) is None or not re.fullmatch(r"[\w.-]+", name):
            raise value.error(
                f"unknown key `{name}`. "
                f"{suggestion(name, (*_TOP_KEYS, *SPLIT_KINDS))}; a split's name "
                "may go on with letters, digits, _, . and -"
            )
    if not entries:
        raise document.error("a recipe needs a split, such as `train:`")
    splits = {
        name: _node(value, name, "", inherited) for name, value in entries.items()
    }
    for root in splits.values():
        if "weight" in root.options:
            raise ValueError(f"{root.context} has no siblings, so it takes no `weight`")
    _resolve_held_out(splits)
    check_schedules(splits)
    return Recipe(document.file, splits, sides, inherited.get("tokenizer"))


def _resolve_held_out(splits: dict[str, Node]) -> None:
    """Work out the splits that each ``not_in`` names. None may lead back to itself."""
    needs: dict[str, list[str]] = {name: [] for name in splits}
    for split, root in splits.items():
        for node in root.walk():
            for name in node.options.get("filter", {}).get("not_in", ()):
                if split_kind(name) is None:
                    raise ValueError(
                        f"{node.context}: `not_in` takes splits, but `{name}` is none. "
                        + suggestion(name, splits)
                    )
                # `valid` stands for valid_news and valid_wiki, if there is no `valid`.
                kin = [
                    s for s in splits if split_kind(s) == name and name not in splits
                ]
                node.held_out += kin or [name]
            needs[split] += node.held_out
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1]
        raise ValueError(
            f"{splits[circle[0]].where}: `not_in` goes in a circle: "
            f"{', '.join(circle)}. Keep it on the split that should lose the rows"
        ) from None


def _node(value: Value, name: str, prefix: str, inherited: dict[str, Any]) -> Node:
    entries = value.entries(_NODE_KEYS)
    kinds = [key for key in entries if key in BY_KIND]
    if len(kinds) != 1:
        raise value.error(
            f"`{name}` must have exactly one of {', '.join(BY_KIND)}, but it has "
            f"{' and '.join(kinds) or 'none'}"
        )
    [kind] = kinds
    readers = {**ANY_NODE, **BY_KIND[kind]}
    options = {key: given for key, given in inherited.items() if key in readers}
    for key, entry in entries.items():
        if key not in readers:
            homes = " or ".join(f"`{k}`" for k in BY_KIND if key in BY_KIND[k])
            raise entry.error(f"`{key}` goes with {homes}, not with `{kind}`")
        try:
            options[key] = readers[key](entry)
        except ValueError as error:
            raise ValueError(f"{error} (in corpus {name!r})") from None
    lines = {key: entry.where for key, entry in entries.items()}
    node = Node(name, kind, value.where, options, lines=lines)
    if kind == "corpora":
        inherited = {key: options[key] for key in INHERITED if key in options}
        for key, entry in entries[kind].entries().items():
            if "/" in key or not key:
                raise entry.error("a corpus needs a name, without `/`")
            node.children[key] = _node(
                entry, prefix + key, f"{prefix}{key}/", inherited
            )
        _check_mix(node)
    return node


def is_weighted(mix: Node) -> bool:
    return any(key in mix.options for key in WEIGHT_KEYS) or any(
        "weight" in child.options for child in mix.children.values()
    )


def _check_mix(mix: Node) -> None:
    children = list(mix.children.values())
    if not children:
        raise ValueError(f"{mix.context}: `corpora` is empty")
    weighted = [child for child in children if "weight" in child.options]
    for child in children:
        if "ratio" in child.options and is_weighted(mix):
            cause = next(
                (f"`{key}`" for key in WEIGHT_KEYS if key in mix.options), None
            )
            raise ValueError(
                f"{child.context} has a `ratio`, but "
                f"{cause or f'the `weight` of {weighted[0].name!r}'} makes its mix a "
                "weighted one. A mix uses ratios or weights, never both: put the "
                "corpora with ratios in a `corpora` of their own"
            )
        if weighted and "weight" not in child.options:
            raise ValueError(
                f"{child.context} has no `weight`, but {weighted[0].name!r} has. Give "
                "every corpus of the mix a weight"
            )
    if weighted and "temperature" in mix.options:
        raise ValueError(
            f"{weighted[0].context} has a `weight`, but its mix makes the weights "
            "from `temperature`. Remove one of the two"
        )
