"""From a column as the file has it to the type that a feature asks for."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.readers.features import Feature, ImageFeature
from fairseq_ext.readers.numbers import (
    CellError,
    holds_numbers,
    narrow,
    parse_numbers,
    refuse,
)

Shape = tuple[int | None, ...] | None

_TEXT, _BYTES = pa.large_string(), pa.large_binary()
_TRUTH = {"false": 0, "0": 0, "no": 0, "true": 1, "1": 1, "yes": 1}


def is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_integer(kind) or types.is_floating(kind) or kind == pa.bool_())


class Converter:
    """Converts the columns of one file, raising ``CellError`` at a bad cell.

    Args:
        decimal: The decimal mark, if the user named it.
        delimiter: The file's delimiter, if it has one.
        untyped: Whether text may stand for numbers, as in CSV.
    """

    def __init__(
        self, decimal: str | None, delimiter: str | None, *, untyped: bool = False
    ) -> None:
        self._notation: Any = {"decimal": decimal, "semicolons": delimiter == ";"}
        self._is_untyped = untyped

    def convert(self, cells: pa.Array, feature: Feature | ImageFeature) -> pa.Array:
        if isinstance(feature, ImageFeature):
            _refuse_missing(cells)
            return cells
        if feature.default is not None and cells.null_count:
            cells = _filled(cells, feature.default)
        return self._convert(cells, feature.dtype, feature.shape)

    def numbers(self, cells: pa.Array) -> np.ndarray | None:
        """Return int64 or float64 values; None if the cells are not numbers."""
        if cells.type == _TEXT and holds_numbers(cells):
            return parse_numbers(cells, **self._notation)
        if not is_number(cells.type):
            return None
        values = np.asarray(cells)
        return narrow(
            values, np.dtype("f8" if values.dtype.kind == "f" else "i8"), cells
        )

    def _convert(self, cells: pa.Array, dtype: str | None, shape: Shape) -> pa.Array:
        _refuse_missing(cells)
        if shape or (shape is None and pa.types.is_large_list(cells.type)):
            return self._lists(cells, dtype, shape)
        if shape == () and dtype != "str" and pa.types.is_nested(cells.type):
            refuse(cells, cells.is_valid(), "{} is not a single value. Give its shape")
        if pa.types.is_decimal(cells.type) and dtype is None:
            dtype = "float64"
        if dtype is None:
            return self._inferred(cells)
        if dtype in ("str", "bytes"):
            keep = dtype == "bytes" and cells.type == _BYTES
            return (
                cells
                if keep
                else as_text(cells).cast(_TEXT if dtype == "str" else _BYTES)
            )
        if dtype == "bool":
            words = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells)))
            found = pc.index_in(words, value_set=pa.array(list(_TRUTH), _TEXT))
            refuse(cells, found.is_null(), "{} is neither true nor false. Correct it")
            return pa.array(list(map(bool, _TRUTH.values()))).take(found)
        if is_number(cells.type):
            values = np.asarray(cells)
        else:
            values = parse_numbers(as_text(cells), **self._notation)
        return pa.array(narrow(values, np.dtype(dtype), cells))

    def _inferred(self, cells: pa.Array) -> pa.Array:
        if pa.types.is_floating(cells.type):
            self.numbers(cells)
        if not self._is_untyped or cells.type != _TEXT:
            return cells
        # As numbers, 007 and a 20-digit id would lose something.
        if pc.any(pc.match_substring_regex(cells, r"^\s*(0\d+|-?\d{19,})\s*$")).as_py():
            return cells
        try:
            values = self.numbers(cells)
        except CellError as error:
            fix = "If the column is text, declare it as Feature(column, str)"
            raise CellError(error.row, f"{error}. {fix}") from None
        return cells if values is None else pa.array(values)

    def _lists(self, cells: pa.Array, dtype: str | None, shape: Shape) -> pa.Array:
        lists = cells if pa.types.is_large_list(cells.type) else _parsed_lists(cells)
        lengths = np.asarray(lists.value_lengths())
        if shape and shape[0] is not None:
            problem = f"{{}} does not have {shape[0]} values. Correct it, or the shape"
            refuse(cells, lengths != shape[0], problem)
        offsets = offsets_of(lengths)
        try:
            values = self._convert(lists.flatten(), dtype, shape and shape[1:])
        except CellError as error:
            row = int(offsets.searchsorted(error.row, "right")) - 1
            raise CellError(row, str(error)) from None
        return pa.LargeListArray.from_arrays(offsets, values)


def as_text(cells: pa.Array) -> pa.Array:
    """Return the cells as text. A float keeps its point, as Python writes it."""
    if cells.type == _TEXT:
        return cells
    if pa.types.is_integer(cells.type) or cells.type == pa.bool_():
        return cells.cast(_TEXT)
    if pa.types.is_floating(cells.type) and not cells.null_count:
        return pa.array(np.asarray(cells).astype(str), _TEXT)
    texts = []
    for row, value in enumerate(cells.to_pylist()):
        try:
            texts.append(_text_of(value))
        except UnicodeDecodeError:
            raise CellError(
                row, "the bytes are not UTF-8. Read them as bytes"
            ) from None
    return pa.array(texts, _TEXT)


def _text_of(value: Any) -> str | None:
    if isinstance(value, (list, tuple, dict, bool)):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode()
    return None if value is None else str(value)


def _refuse_missing(cells: pa.Array) -> None:
    if cells.null_count:
        problem = "the value is missing. Fill it in, or remove the row"
        refuse(cells, cells.is_null(), problem)


def _filled(cells: pa.Array, default: Any) -> pa.Array:
    if pa.types.is_null(cells.type):
        return pa.array([_text_of(default)] * len(cells), _TEXT)
    if cells.type != _TEXT:
        try:
            filler = pa.scalar(default, cells.type)
            if filler.as_py() == default:
                return cells.fill_null(filler)
        except (pa.ArrowException, OverflowError):
            pass  # It does not fit the column's type, but both fit text.
    return as_text(cells).fill_null(_text_of(default))


def _parsed_lists(cells: pa.Array) -> pa.Array:
    rows = []
    for row, text in enumerate(as_text(cells).to_pylist()):
        if not text.lstrip().startswith("["):
            rows.append(text.split())
            continue
        try:
            rows.append([_text_of(item) for item in json.loads(text)])
        except (ValueError, RecursionError):
            problem = f"{text!r:.60} is not a list. Write it as [1, 2, 3] or 1 2 3"
            raise CellError(row, problem) from None
    return pa.array(rows, pa.large_list(_TEXT))
