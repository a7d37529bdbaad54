"""Refusing a chat's turns by position, where their roles show that to be wrong."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import pyarrow.compute as pc

from fairseq_ext.cache.file_digests import file_digest, remembered
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.corpus.sources.records import Feature, RecordDataset
from fairseq_ext.formats.streams import list_files
from fairseq_ext.recipe.building.chat_cells import ROLE_KEYS
from fairseq_ext.recipe.nodes import RecordsNode
from fairseq_ext.recipe.nodes.table_keys import Column, role_named

#: The roles whose turn cannot be meant, by field.
_WRONG_ROLES = {
    "response": ("user", "system"),
    "target": ("user", "system"),
    "prompt": ("system",),
    "source": ("system",),
}


def check_turn_roles(node: RecordsNode, columns: Mapping[str, Column]) -> None:
    """Raise if a field such as ``messages.1.content`` takes the wrong speaker's turn.

    A recipe that tests the turn's role with ``where`` has said what it means.
    """
    if "response" not in columns and "target" not in columns:
        return
    for field, wrong in _WRONG_ROLES.items():
        turn, _, text_key = str(columns.get(field)).rpartition(".")
        chats, _, position = turn.rpartition(".")
        if text_key not in ROLE_KEYS or not position.removeprefix("-").isdecimal():
            continue
        role_column = f"{turn}.{ROLE_KEYS[text_key]}"
        if role_column in (node.conditions or {}):
            continue
        for file in list_files(node.paths):
            if fault := _first_among(file, role_column, wrong, node):
                raise ValueError(
                    f"{file}{fault}, so `{turn}.{text_key}` is no {field}. A language "
                    f"model reads a chat by its roles with `fields: {{messages: "
                    f"{chats}}}`. To go by position, choose the rows with `where`, as "
                    f"in `where: {{{role_column}: ROLE}}`"
                )


def _first_among(
    file: Path, column: str, roles: tuple[str, ...], node: RecordsNode
) -> str:
    """Describe the first row whose cell is one of the roles; "" if there is none."""

    def search() -> str:
        features = {"role": Feature(column, str, default="")}
        try:
            table = RecordDataset(file, features, **node.table_options)
        except ValueError:  # The turns have no roles.
            return ""
        cells = table.column("role")
        for role in pc.unique(cells).to_pylist():  # In the order of their first rows.
            if role_named(role) in roles:
                where = table.origin(pc.index(cells, role).as_py())
                # The path is left out, since the answer serves any copy of the file.
                return f"{where.removeprefix(str(file))}: `{column}` is {role!r}"
        return ""

    settings = repr((column, roles, node.table_options))
    return remembered(digest("roles", file_digest(file), settings), search)
