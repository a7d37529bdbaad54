"""``pairs``, and the placeholders ``{pair}``, ``{source}`` and ``{target}``.

The parser turns a node with ``pairs`` into an ordinary mix that has a corpus for each
direction, so nothing else needs to know the key.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.formats.streams import (
    plain_suffix,
)
from fairseq_ext.recipe.nodes.directed_paths import filled, find_paths
from fairseq_ext.recipe.nodes.kinds import (
    BinarizedNode,
    Columns,
    Node,
    RecordsNode,
    StoredNode,
    TextNode,
)
from fairseq_ext.recipe.nodes.table_keys import Column
from fairseq_ext.recipe.nodes.values import Pair, one_or_more, read_pair
from fairseq_ext.recipe.nodes.yaml_reader import Value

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
    node = replace(
        node, columns=_columns(node, recipe_folder), conditions=_conditions(node)
    )
    if isinstance(node, BinarizedNode):
        return replace(
            node, folder=find_paths(node, node.folder, recipe_folder)[0].path
        )
    if isinstance(node.paths, dict):  # `text: {source: FILE, target: FILE}`
        files = {
            field: [f.path for p in paths for f in find_paths(node, p, recipe_folder)]
            for field, paths in node.paths.items()
        }
        return replace(node, paths=files)
    found = [each for p in node.paths for each in find_paths(node, p, recipe_folder)]
    paths = [path for path, _ in found]
    if isinstance(node, TextNode) or node.pair is None:
        return replace(node, paths=paths)
    fields = _fields(node, node.pair, [is_reversed for _, is_reversed in found])
    return replace(node, paths=paths, fields=fields)


def check_distinct(corpora: Sequence[Node]) -> None:
    """Raise if two directions would read the very same files, or columns of a table."""
    first: dict[str, Node] = {}
    for node in corpora:
        if isinstance(node, TextNode) and isinstance(node.paths, dict):
            other = first.setdefault(repr(node.paths), node)
            if other is not node:
                raise ValueError(
                    f"{node.context} would read the same files as {other.name!r}. Put "
                    "{source} and {target} in their paths"
                )
        if isinstance(node, RecordsNode) and not _is_read_by_language(node):
            other = first.setdefault(
                repr((node.paths, node.fields, node.conditions)), node
            )
            if other is not node:
                raise ValueError(
                    f"{node.context} would read the same columns of the same table as "
                    f"{other.name!r}. Name the columns by language, as in "
                    '`fields: {source: "{source}", target: "{target}"}`, or put '
                    "{pair} in the path"
                )


def _all_filled(value: Any, pair: Pair) -> Any:
    """Fill the placeholders of a column or a test, at any depth."""
    if isinstance(value, list):
        return [_all_filled(item, pair) for item in value]
    if isinstance(value, dict):
        return {key: _all_filled(item, pair) for key, item in value.items()}
    return filled(value, pair) if isinstance(value, str) else value


def _columns(node: StoredNode, recipe_folder: Path) -> Columns | None:
    """Return ``columns`` for one direction."""
    if node.columns is None:
        return None
    found = (find_paths(node, path, recipe_folder) for path in node.columns.paths)
    return replace(node.columns, paths=[each.path for own in found for each in own])


def _conditions(node: StoredNode) -> dict[str | int, Any] | None:
    """Return ``where`` for one direction."""
    if node.conditions is None or node.pair is None:
        return node.conditions
    conditions: dict[str | int, Any] = {}
    for typed, typed_test in node.conditions.items():
        column, test = _all_filled([typed, typed_test], node.pair)
        if conditions.setdefault(column, test) != test:
            raise ValueError(
                f"{node.context}: `where` has two different tests for the column "
                f"{column!r}. Give this direction a corpus of its own"
            )
    return conditions


def _is_read_by_language(node: RecordsNode) -> bool:
    """Say whether it is a translation memory, whose columns are its languages."""
    suffixes = {plain_suffix(path) for path in node.paths}
    return not node.fields and (node.format == "tmx" or suffixes == {".tmx"})


def _fields(
    node: RecordsNode, pair: Pair, are_reversed: list[bool]
) -> dict[str, Column] | None:
    """Return the columns of one direction, given the order in each table's name."""
    typed = dict(node.fields or {})
    fields: dict[str, Column] = _all_filled(typed, pair)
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
