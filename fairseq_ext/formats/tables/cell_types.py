"""The Arrow types of cells, and which values may stand for text.

A single value, such as a number or a date, has one spelling and may be read as text.
A list or an object has none: its JSON would be trained on as if it were a sentence.
"""

from __future__ import annotations

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.formats.numbers import CellError

TEXT = pa.large_string()
BYTES = pa.large_binary()
_TURN_KEYS = ({"role", "content"}, {"from", "value"})


class NestedValueError(CellError):
    """A cell holds a list or an object, where a single value is needed."""

    def __init__(self, row: int, value: object) -> None:
        self.value = value
        kind = "an object" if isinstance(value, dict) else "a list"
        super().__init__(row, f"it holds {kind}, not a single value: {value!r:.60}")

    def advice(self, column: str | int) -> str:
        """Return the message, with a name that leads to the cell's text."""
        whole = column if isinstance(column, str) else "NAME"
        name, value, is_in_list, is_chat = whole, self.value, False, False
        while isinstance(value, (dict, list, tuple)):
            if isinstance(value, dict):
                is_chat |= is_in_list and any(keys <= set(value) for keys in _TURN_KEYS)
                key = _text_key(value) if is_in_list else next(iter(value), "KEY")
                name, value = f"{name}.{key}", value.get(key)
            else:
                name, value, is_in_list = f"{name}.0", next(iter(value), None), True
        advice = f"Name one of its values, as in {name!r:.80}"
        if is_chat:
            chat = f"`fields: {{messages: {whole}}}`"
            return f"{self}. {advice}. To train a language model on chats, give {chat}"
        return f"{self}. {advice}, or save the file with a row for each"


def _text_key(item: dict[str, object]) -> str:
    """Return the key of a list's item that holds its text, and not its role or id."""
    usual = (key for key in ("content", "value", "text") if key in item)
    sizes = {key: len(text) for key, text in item.items() if isinstance(text, str)}
    longest = max(item, key=lambda key: sizes.get(key, -1), default="KEY")
    return next(usual, longest)


def is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_integer(kind) or types.is_floating(kind) or kind == pa.bool_())


def is_blank(cells: pa.Array) -> np.ndarray:
    """Mark the text cells that are null, empty or all white space."""
    blank = pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells))
    return np.asarray(blank.fill_null(True))


def nulled(cells: pa.Array, mask: np.ndarray) -> pa.Array:
    return pc.if_else(mask, None, cells) if mask.any() else cells


def without_nan(cells: pa.Array) -> pa.Array:
    """Return the cells with null for NaN, which is how pandas marks a missing value."""
    if not pa.types.is_floating(cells.type):
        return cells
    return nulled(cells, np.isnan(cells.to_numpy(zero_copy_only=False)))


def widened(*kinds: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of all these, if there is one."""
    schemas = [pa.schema({"cells": kind}) for kind in kinds]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def large_type(kind: pa.DataType) -> pa.DataType:
    """Return the plain type with 64-bit offsets, which an array needs beyond 2 GB."""
    if pa.types.is_dictionary(kind):
        return large_type(kind.value_type)
    if kind in (pa.string(), pa.string_view()):
        return TEXT
    if kind in (pa.binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return BYTES
    if is_list(kind):
        return pa.large_list(large_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, large_type(field.type)) for field in kind])
    return kind


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    return isinstance(kind, lists)


def as_text(cells: pa.Array, *, lists_as_json: bool = False) -> pa.Array:
    """Return single values as text. A float keeps its point, as Python writes it.

    Args:
        lists_as_json: Write a list as JSON, for a caller that will parse it again.

    Raises:
        NestedValueError: A cell holds a list or an object.
    """
    if cells.type == TEXT:
        return cells
    if pa.types.is_integer(cells.type) or cells.type == pa.bool_():
        return cells.cast(TEXT)
    if pa.types.is_floating(cells.type):
        digits = cells.to_numpy(zero_copy_only=False).astype(str)
        return pa.array(digits, pa.string(), np.asarray(cells.is_null())).cast(TEXT)
    refused = (dict,) if lists_as_json else (dict, list, tuple)
    texts = []
    for row, value in enumerate(cells.to_pylist()):
        if isinstance(value, refused):
            raise NestedValueError(row, value)
        try:
            texts.append(text_of(value))
        except UnicodeDecodeError:
            problem = "it holds bytes that are not UTF-8, so they are no text"
            raise CellError(row, f"{problem}. Name another column") from None
    return pa.array(texts, TEXT)


def text_of(value: object) -> str | None:
    if isinstance(value, (list, tuple, dict, bool)):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode()
    return None if value is None else str(value)


_TRUTH = {"false": False, "0": False, "no": False, "true": True, "1": True, "yes": True}


def truth_values(cells: pa.Array) -> pa.Array:
    """Return true, false or, for a cell that says neither, null."""
    words = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells)))
    found = pc.index_in(words, value_set=pa.array(list(_TRUTH), TEXT))
    return pa.array(list(_TRUTH.values())).take(found)
