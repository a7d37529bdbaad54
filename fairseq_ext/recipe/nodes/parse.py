"""From a recipe file to checked nodes. No data file is opened and no code is run."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.core.files import PathLike
from fairseq_ext.recipe.nodes.checks import check_splits
from fairseq_ext.recipe.nodes.directions import (
    DIRECTED,
    check_distinct,
    read_directions,
    with_languages,
)
from fairseq_ext.recipe.nodes.kinds import KINDS, MixNode, Node
from fairseq_ext.recipe.nodes.tokenizer_keys import read_tokenizer
from fairseq_ext.recipe.nodes.tree import CHECKS, SPLIT_KINDS, Recipe, split_kind
from fairseq_ext.recipe.nodes.yaml_reader import (
    Value,
    read_document,
    read_recipe_text,
    suggestion,
)

RECIPE_VERSION = 1
_TOP_KEYS = ("version", "tokenizer", "language_tags", "allow")
_NODE_KEYS = dict.fromkeys(
    [*KINDS, "pairs", *(name for cls in KINDS.values() for name in cls.declared_keys())]
)


class _Given(NamedTuple):
    """A key's checked value, and the file and line that it stands on."""

    value: Any
    where: str


def load_recipe(path: PathLike, text: str | None = None) -> Recipe:
    """Read and check a recipe. Every error gives the file and the line.

    Args:
        text: Stands in for what the file holds now.
    """
    file = Path(os.path.abspath(path))
    text = read_recipe_text(file) if text is None else text
    document = read_document(file, text)
    entries = document.entries()
    if "version" in entries:
        _check_version(entries.pop("version"))
    inherited, tokenizer, language_tags = {}, None, []
    if "tokenizer" in entries:
        entry = entries.pop("tokenizer")
        tokenizer = read_tokenizer(entry)
        inherited["tokenizer"] = _Given(tokenizer, entry.where)
    if "language_tags" in entries:
        language_tags = _read_language_tags(entries.pop("language_tags"))
    checks = entries.pop("allow").items() if "allow" in entries else []
    allowed = [check.choice(CHECKS) for check in checks]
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
        name: _with_held_out(_read_node(value, name, "", inherited), entries)
        for name, value in entries.items()
    }
    check_splits(splits)
    return Recipe(file, splits, language_tags, tokenizer, allowed, text)


def _check_version(version: Value) -> None:
    if version.number() != RECIPE_VERSION:
        raise version.error(
            f"this release reads recipes of version {RECIPE_VERSION}, not "
            f"{version.text()}. Upgrade fairseq-ext"
        )


def _read_language_tags(value: Value) -> list[str]:
    choices = ("source", "target", "m2m", "mbart")
    sides = [side.choice(choices) for side in value.items()]
    if len(sides) > 1 and set(sides) - {"source", "target"}:
        raise value.error("`m2m` and `mbart` are whole layouts, so each stands alone")
    if len(set(sides)) < len(sides):
        raise value.error("`language_tags` names a side twice")
    return sides


def _read_node(
    value: Value, name: str, prefix: str, inherited: Mapping[str, _Given]
) -> Node:
    """Read a node and those below it, whose names will begin with ``prefix``."""
    entries = value.entries(_NODE_KEYS)
    kinds = [key for key in entries if key in KINDS]
    if len(kinds) != 1:
        raise value.error(
            f"`{name}` must have exactly one of {', '.join(KINDS)}, but it has "
            f"{' and '.join(kinds) or 'none'}"
        )
    cls = KINDS[kinds[0]]
    if "pairs" in entries:
        return _read_pairs(cls, value, name, prefix, inherited)
    members = entries.pop(MixNode.kind, None)
    given = _read_keys(cls, entries, name, inherited)
    children = {}
    for key, entry in members.entries().items() if members else ():
        if "/" in key or not key:
            raise entry.error("a corpus needs a name, without `/`")
        child = prefix + key
        children[key] = _read_node(entry, child, f"{child}/", _handed_down(given))
    node = _node(cls, given, name=name, where=value.where, children=children)
    return with_languages(node, value.file.parent)


def _read_pairs(
    cls: type[Node],
    value: Value,
    name: str,
    prefix: str,
    inherited: Mapping[str, _Given],
) -> Node:
    """Read a node that has ``pairs``, as a mix with a corpus for each direction."""
    entries = value.entries()
    pairs = entries.pop("pairs")
    if cls not in DIRECTED:
        homes = " or ".join(f"`{kind.kind}`" for kind in DIRECTED)
        raise pairs.error(f"`pairs` goes with {homes}, not with `{cls.kind}`")
    if "pair" in entries:
        raise entries["pair"].error("`pair` and `pairs` are both given. Remove one")
    of_mix = {key: entry for key, entry in entries.items() if _is_for_mix(key)}
    of_corpus = {key: entry for key, entry in entries.items() if key not in of_mix}
    mix = _read_keys(MixNode, of_mix, name, inherited)
    mix.pop("pair", None)  # One that was inherited.
    shared = _read_keys(cls, of_corpus, name, _handed_down(mix))
    children = {}
    for key, (pair, where) in read_directions(pairs).items():
        given = {**shared, "pair": _Given(pair, where)}
        corpus = _node(cls, given, name=prefix + key, where=where)
        children[key] = with_languages(corpus, value.file.parent)
    check_distinct(list(children.values()))
    return _node(MixNode, mix, name=name, where=value.where, children=children)


def _is_for_mix(key: str) -> bool:
    """Say whether a key beside ``pairs`` belongs to the mix or to each direction."""
    if key == "slice":
        # A slice of the mix would hold out other rows in de-en than in en-de, and the
        # model would train on the held-out pairs.
        return False
    return key in MixNode.declared_keys()


def _read_keys(
    cls: type[Node],
    entries: Mapping[str, Value],
    name: str,
    inherited: Mapping[str, _Given],
) -> dict[str, _Given]:
    """Return a node's own keys, and the inherited ones that its kind takes."""
    declared = cls.declared_keys()
    given = {key: value for key, value in inherited.items() if key in declared}
    for key, entry in entries.items():
        if key not in declared:
            homes = [f"`{k}`" for k in KINDS if key in KINDS[k].declared_keys()]
            raise entry.error(
                f"`{key}` goes with {' or '.join(homes)}, not with `{cls.kind}`"
            )
        try:
            given[key] = _Given(declared[key].read(entry), entry.where)
        except ValueError as error:
            raise ValueError(f"{error} (in corpus {name!r})") from None
    return given


def _handed_down(mix: Mapping[str, _Given]) -> dict[str, _Given]:
    declared = MixNode.declared_keys()
    return {key: given for key, given in mix.items() if declared[key].inherited}


def _node(cls: type[Node], given: Mapping[str, _Given], **other: Any) -> Node:
    values = {key: entry.value for key, entry in given.items()}
    lines = {key: entry.where for key, entry in given.items()}
    return cls.from_keys(values, lines, **other)


def _with_held_out(node: Node, splits: Collection[str]) -> Node:
    """Return the tree with the splits that each ``not_in`` stands for."""
    held_out = []
    for name in node.filter.not_in:
        if split_kind(name) is None:
            raise ValueError(
                f"{node.context}: `not_in` takes splits, but `{name}` is none. "
                + suggestion(name, splits)
            )
        # `valid` stands for valid_news and valid_wiki, if there is no `valid`.
        same_kind = [split for split in splits if split_kind(split) == name]
        held_out += same_kind if same_kind and name not in splits else [name]
    children = {k: _with_held_out(child, splits) for k, child in node.children.items()}
    return dataclasses.replace(node, held_out=held_out, children=children)
