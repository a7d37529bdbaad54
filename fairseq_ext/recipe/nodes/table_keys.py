"""Parsing ``fields``, ``labels`` and ``where`` of a ``records`` node."""

from __future__ import annotations

from pathlib import Path

from fairseq_ext.formats.tables.conditions import Test, checked_test
from fairseq_ext.recipe.nodes.values import (
    one_or_more,
    read_mapping,
    read_signed,
    read_texts,
)
from fairseq_ext.recipe.nodes.yaml_reader import Value

#: A column's name or its position. A label may have a list of columns.
Column = str | int | list["Column"]


def read_fields(value: Value) -> dict[str, Column]:
    return {field: _read_column(entry) for field, entry in value.entries().items()}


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
        readers = {"min": read_signed, "max": read_signed, "not": _read_test}
        return read_mapping(value, readers)
    if value.is_list:
        return [_read_test(item) for item in one_or_more(value)]
    test = value.plain()
    return test if test is None or isinstance(test, (int, float)) else value.text()
