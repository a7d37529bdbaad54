"""Parsing ``fields``, ``turns``, ``labels`` and ``where`` of a ``records`` node."""

from __future__ import annotations

import difflib
from pathlib import Path

from fairseq_ext.formats.tables.conditions import NUMBER_KEYS, Test, checked_test
from fairseq_ext.recipe.nodes.values import (
    one_or_more,
    read_mapping,
    read_signed,
    read_texts,
)
from fairseq_ext.recipe.nodes.yaml_reader import Value

#: A column's name or its position. A field may have a list of columns.
Column = str | int | list["Column"]

#: The field that holds a chat, and the role whose turns are in the loss.
MESSAGES, ASSISTANT = "messages", "assistant"
_USUAL_ROLES = ("system", "user", ASSISTANT)
_SAME_ROLES = {"human": "user", "gpt": ASSISTANT}


def role_named(name: str) -> str:
    """Return the one name of a role, however a chat or a recipe spells it."""
    name = name.strip().lower()
    return _SAME_ROLES.get(name, name)


def read_fields(value: Value) -> dict[str, Column]:
    return {field: _read_column(entry) for field, entry in value.entries().items()}


def read_turns(value: Value) -> dict[str, str]:
    """Return the text before each role's turn."""
    texts: dict[str, str] = {}
    for name, entry in value.entries().items():
        role = role_named(name)
        if role in texts:
            raise entry.error(f"`turns` has the role `{role}` twice. Remove one")
        alike = difflib.get_close_matches(role, _USUAL_ROLES, 1, cutoff=0.75)
        if alike and role not in _USUAL_ROLES:
            raise entry.error(f"unknown role `{name}`. Did you mean `{alike[0]}`?")
        texts[role] = entry.text()
    return texts


def read_labels(value: Value) -> list[str] | Path:
    return read_texts(value) if value.is_list else value.path()


def read_where(value: Value) -> dict[str | int, Test]:
    """Return the test of each column, by the column's name or position."""
    tests: dict[str | int, Test] = {}
    keys = value.keys() if value.is_mapping else []
    positions = {key.text().strip() for key in keys if key.is_integer}
    for name, entry in value.entries().items():
        test = _read_test(entry)
        try:
            tests[int(name) if name in positions else name] = checked_test(test)
        except ValueError as error:
            raise entry.error(str(error)) from None
    return tests


def _read_column(value: Value) -> Column:
    if value.is_list:
        return [_read_column(item) for item in one_or_more(value)]
    return value.integer(0) if value.is_integer else value.text("a column")


def _read_test(value: Value) -> object:
    if value.is_mapping:
        readers = {**dict.fromkeys(NUMBER_KEYS, read_signed), "not": _read_test}
        return read_mapping(value, readers)
    if value.is_list:
        return [_read_test(item) for item in one_or_more(value)]
    test = value.plain()
    return test if test is None or isinstance(test, (int, float)) else value.text()
