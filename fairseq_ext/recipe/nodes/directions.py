"""``pairs``, and the placeholders ``{pair}``, ``{source}`` and ``{target}``.

The parser turns a node with ``pairs`` into an ordinary mix that has a corpus for each
direction, so nothing else needs to know the key.
"""

from __future__ import annotations

import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.formats.streams import (
    COMPRESSED_SUFFIXES,
    matching_files,
    plain_suffix,
)
from fairseq_ext.recipe.nodes.kinds import BinarizedNode, Node, RecordsNode, TextNode
from fairseq_ext.recipe.nodes.table_keys import Column
from fairseq_ext.recipe.nodes.values import Pair, one_or_more, read_pair
from fairseq_ext.recipe.nodes.yaml_reader import PLACEHOLDER, Value

#: The kinds of node that take ``pairs`` and placeholders.
DIRECTED = (TextNode, BinarizedNode, RecordsNode)
#: The values of ``fields`` that follow the order of the languages in a table's name.
_BY_ORDER: list[dict[str, Column]] = [
    {"source": "source", "target": "target"},
    {"source": 0, "target": 1},
]


class Direction(NamedTuple):
    pair: Pair
    #: The file and line that list it.
    where: str


def read_directions(value: Value) -> dict[str, Direction]:
    """Return the directions of ``pairs`` by name, such as ``de-en``."""
    directions = {}
    for item in one_or_more(value):
        pair = read_pair(item)
        name = "-".join(pair)
        if name in directions:
            raise item.error(f"`pairs` has the direction {name} twice. Remove one")
        if "/" in name:
            raise item.error(f"{name} cannot name a corpus. Write it without `/`")
        directions[name] = Direction(pair, item.where)
    return directions


def with_languages(node: Node, recipe_folder: Path) -> Node:
    """Return a corpus with its ``pair`` in place of the placeholders."""
    if not isinstance(node, DIRECTED):
        return node
    if isinstance(node, BinarizedNode):
        return replace(node, folder=_find(node, node.folder, recipe_folder).path)
    found = [_find(node, path, recipe_folder) for path in node.paths]
    paths = [path for path, _ in found]
    if isinstance(node, TextNode) or node.pair is None:
        return replace(node, paths=paths)
    fields = _fields(node, node.pair, [is_reversed for _, is_reversed in found])
    return replace(node, paths=paths, fields=fields)


def check_distinct(corpora: Sequence[Node]) -> None:
    """Raise if two directions would read the very same columns of one table."""
    first: dict[str, Node] = {}
    for node in corpora:
        if isinstance(node, RecordsNode) and not _is_read_by_language(node):
            other = first.setdefault(repr((node.paths, node.fields)), node)
            if other is not node:
                raise ValueError(
                    f"{node.context} would read the same columns of the same table as "
                    f"{other.name!r}. Name the columns by language, as in "
                    '`fields: {source: "{source}", target: "{target}"}`, or put '
                    "{pair} in the path"
                )


class _Found(NamedTuple):
    path: Path
    #: Whether its ``{pair}`` has the target language first.
    is_reversed: bool


def _find(node: Node, path: Path, recipe_folder: Path) -> _Found:
    """Fill in a path. If neither order exists, opening the corpus will say so."""
    # The names of the folders above the recipe are no placeholders.
    start = recipe_folder if path.is_relative_to(recipe_folder) else Path(path.anchor)
    typed, pair = str(path.relative_to(start)), node.pair
    placeholder = PLACEHOLDER.search(typed)
    # A file may really have such a name.
    if not placeholder or glob.glob(f"{glob.escape(str(path))}*"):
        return _Found(path, is_reversed=False)
    if pair is None:
        raise ValueError(
            f"{node.context}: its path has {placeholder[0]}, so it needs a `pair` or "
            "`pairs` of its own"
        )
    typed = _filled(typed, pair)
    own, other = (
        start / typed.replace("{pair}", "-".join(order)) for order in (pair, pair[::-1])
    )
    if own != other and not _exists(node, own, pair) and _exists(node, other, pair):
        return _Found(other, is_reversed=True)
    return _Found(own, is_reversed=False)


def _filled(text: str, pair: Pair) -> str:
    return text.replace("{source}", pair[0]).replace("{target}", pair[1])


def _exists(node: Node, path: Path, pair: Pair) -> bool:
    names = [str(path)]
    if isinstance(node, TextNode):
        names = [f"{path}.{pair[0]}{end}" for end in ("", *COMPRESSED_SUFFIXES)]
    return any(
        Path(name).exists() or (glob.has_magic(name) and matching_files(Path(name)))
        for name in names
    )


def _is_read_by_language(node: RecordsNode) -> bool:
    """Say whether it is a translation memory, whose columns are its languages."""
    suffixes = {plain_suffix(path) for path in node.paths}
    return not node.fields and (node.format == "tmx" or suffixes == {".tmx"})


def _fields(
    node: RecordsNode, pair: Pair, are_reversed: list[bool]
) -> dict[str, Column] | None:
    """Return the columns of one direction, given the order in each table's name."""
    typed = dict(node.fields or {})
    fields = {
        field: _filled(column, pair) if isinstance(column, str) else column
        for field, column in typed.items()
    }
    is_by_language = fields != typed or _is_read_by_language(node)
    is_by_language |= (fields.get("source"), fields.get("target")) == pair
    if is_by_language or not any(are_reversed):
        return None if node.fields is None else fields
    fields = fields or _BY_ORDER[0]
    if fields not in _BY_ORDER or not all(are_reversed):
        raise ValueError(
            f"{node.context}: its table is named {pair[1]}-{pair[0]}, the other way "
            "round, and `fields` does not tell which column has which language. Name "
            "the columns with {source} and {target}, or give this direction a corpus "
            "of its own"
        )
    return {"source": fields["target"], "target": fields["source"]}
