"""From a column as the file has it to the type that a feature asks for."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.numbers import CellError, Notation, narrow, refuse
from fairseq_ext.formats.tables.columns import TEXT, is_blank, widened
from fairseq_ext.formats.tables.features import Feature, ImageFeature

Shape = tuple[int | None, ...] | None

MISSING = "the value is missing"
_BYTES = pa.large_binary()
_TRUTH = {"false": 0, "0": 0, "no": 0, "true": 1, "1": 1, "yes": 1}


def is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_integer(kind) or types.is_floating(kind) or kind == pa.bool_())


class Converter:
    """Converts one column of one file, raising ``CellError`` at a bad cell.

    Each batch goes through ``prepare`` and then ``convert``.

    Args:
        has_blanks: Whether the format, like CSV, has no other way to leave a cell out.
        required: Whether a blank cell is a missing value even in a field of text.
        least: A type to widen the result to.

    Attributes:
        has_changed: Whether the batches of this pass differ in type.
    """

    def __init__(
        self,
        feature: Feature | ImageFeature,
        notation: Notation,
        *,
        has_blanks: bool,
        required: bool,
        least: pa.DataType | None,
    ) -> None:
        self._feature, self.column, self.notation = feature, feature.column, notation
        self._has_blanks, self._required, self._least = has_blanks, required, least
        #: The type of all cells so far, and whether text may stand for numbers.
        self._given: tuple[pa.DataType, bool] | None = None
        self._result = least
        self.has_changed = self._is_rereading = self._has_results = False

    def settle(self) -> bool:
        """End a pass over the file, and say whether all that it assumed has held."""
        if not self.notation.settle() or self._is_rereading:
            self._result, self.has_changed = self._least, True
        has_held = not self.has_changed
        self.has_changed = self._is_rereading = self._has_results = False
        return has_held

    def prepare(self, cells: pa.Array, untyped: bool) -> pa.Array:
        """Return the cells in the column's type so far, null where one is missing."""
        feature, default = self._feature, getattr(self._feature, "default", None)
        before = self._given or (cells.type, untyped)
        kind = widened(before[0], cells.type) or TEXT
        cells = as_text(cells) if kind == TEXT else cells.cast(kind, safe=False)
        dtype, shape = getattr(feature, "dtype", "bytes"), getattr(feature, "shape", ())
        may_be_text = dtype in (None, "str") and not shape
        blank = is_blank(cells) if self._has_blanks else None
        if blank is not None and (
            self._required or default is not None or not may_be_text
        ):
            cells, blank = _without(cells, blank), None
        if default is not None and cells.null_count:
            cells = _filled(cells, default)
            kind = kind if pa.types.is_null(kind) else cells.type
        given = kind, untyped or before[1]
        if self._given and (
            given[0] != before[0] or (kind == TEXT and given != before)
        ):
            self.has_changed = self._is_rereading = True
        self._given = given
        self._see(cells, dtype, shape)
        if blank is not None and dtype is None and self._holds_numbers():
            return _without(cells, blank)
        return cells

    def _see(self, cells: pa.Array, dtype: str | None, shape: Shape) -> None:
        """Show the notation those cells that are single numbers, or may be, as text."""
        if shape or pa.types.is_nested(cells.type) or is_number(cells.type):
            return
        if dtype is None and not pa.types.is_decimal(cells.type):
            is_parsed = self._is_untyped(cells)
        else:
            is_parsed = dtype not in ("str", "bytes", "bool")
        if is_parsed:
            self.notation.see(as_text(cells).drop_null())

    def _is_untyped(self, cells: pa.Array) -> bool:
        return bool(self._given and self._given[1] and cells.type == TEXT)

    def _holds_numbers(self) -> bool:
        return (
            self.notation.verdict.holds_numbers and not self.notation.verdict.has_codes
        )

    def convert(self, cells: pa.Array) -> pa.Array:
        feature = self._feature
        if isinstance(feature, ImageFeature):
            _refuse_missing(cells)
        else:
            cells = self._convert(cells, feature.dtype, feature.shape)
        before = self._result or cells.type
        self._result = widened(before, cells.type) or cells.type
        self.has_changed |= self._has_results and self._result != before
        self._has_results = True
        return cells.cast(self._result, safe=False)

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
                else as_text(cells).cast(TEXT if dtype == "str" else _BYTES)
            )
        if dtype == "bool":
            found = truth_values(cells)
            refuse(cells, found.is_null(), "{} is neither true nor false. Correct it")
            return found
        if is_number(cells.type):
            values = np.asarray(cells)
        else:
            values = self.notation.parse(as_text(cells))
        return pa.array(narrow(values, np.dtype(dtype), cells))

    def _inferred(self, cells: pa.Array) -> pa.Array:
        if pa.types.is_floating(cells.type):
            _as_numbers(cells)
        if not self._is_untyped(cells) or not self._holds_numbers():
            return cells
        try:
            return pa.array(self.notation.parse(cells))
        except CellError as error:
            fix = "If the column is text, declare it as Feature(column, str)"
            raise CellError(error.row, f"{error}. {fix}") from None

    def _lists(self, cells: pa.Array, dtype: str | None, shape: Shape) -> pa.Array:
        lists = cells if pa.types.is_large_list(cells.type) else _parsed_lists(cells)
        lengths = np.asarray(lists.value_lengths())
        if shape and shape[0] is not None:
            problem = f"{{}} does not have {shape[0]} values. Correct it, or the shape"
            refuse(cells, lengths != shape[0], problem)
        offsets = offsets_of(lengths)
        try:
            items, inner = lists.flatten(), shape and shape[1:]
            self._see(items, dtype, inner)
            values = self._convert(items, dtype, inner)
        except CellError as error:
            row = int(offsets.searchsorted(error.row, "right")) - 1
            raise CellError(row, str(error)) from None
        return pa.LargeListArray.from_arrays(offsets, values)


def column_numbers(cells: pa.ChunkedArray, notation: Notation) -> np.ndarray | None:
    """Return int64 or float64 values; None if the cells are not numbers."""
    if cells.type == TEXT:
        for chunk in cells.chunks:
            notation.see(chunk)
    if not (notation.verdict.holds_numbers or is_number(cells.type)):
        return None
    parts: list[np.ndarray] = []
    for chunk in cells.chunks:
        try:
            parts.append((notation.parse if cells.type == TEXT else _as_numbers)(chunk))
        except CellError as error:
            raise CellError(sum(map(len, parts)) + error.row, str(error)) from None
    return np.concatenate(parts)


def _as_numbers(cells: pa.Array) -> np.ndarray:
    values = np.asarray(cells)
    return narrow(values, np.dtype("f8" if values.dtype.kind == "f" else "i8"), cells)


def truth_values(cells: pa.Array) -> pa.Array:
    """Return true, false or, for a cell that says neither, null."""
    words = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells)))
    found = pc.index_in(words, value_set=pa.array(list(_TRUTH), TEXT))
    return pa.array(list(map(bool, _TRUTH.values()))).take(found)


def as_text(cells: pa.Array) -> pa.Array:
    """Return the cells as text. A float keeps its point, as Python writes it."""
    if cells.type == TEXT:
        return cells
    if pa.types.is_integer(cells.type) or cells.type == pa.bool_():
        return cells.cast(TEXT)
    if pa.types.is_floating(cells.type) and not cells.null_count:
        return pa.array(np.asarray(cells).astype(str), pa.string()).cast(TEXT)
    texts = []
    for row, value in enumerate(cells.to_pylist()):
        try:
            texts.append(_text_of(value))
        except UnicodeDecodeError:
            raise CellError(
                row, "the bytes are not UTF-8. Read them as bytes"
            ) from None
    return pa.array(texts, TEXT)


def _text_of(value: Any) -> str | None:
    if isinstance(value, (list, tuple, dict, bool)):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode()
    return None if value is None else str(value)


def _refuse_missing(cells: pa.Array) -> None:
    if cells.null_count:
        fix = "Fill it in or, to drop and count such rows, give `bad_rows: skip`"
        refuse(cells, cells.is_null(), f"{MISSING}. {fix}")


def _without(cells: pa.Array, blank: np.ndarray) -> pa.Array:
    return pc.if_else(blank, None, cells) if blank.any() else cells


def _filled(cells: pa.Array, default: Any) -> pa.Array:
    if pa.types.is_null(cells.type):
        return pa.array([_text_of(default)] * len(cells), TEXT)
    if cells.type != TEXT:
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
    return pa.array(rows, pa.large_list(TEXT))
