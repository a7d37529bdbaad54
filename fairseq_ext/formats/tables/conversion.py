"""Converting a column from the file's own type to the type of its feature."""

from __future__ import annotations

import json

import numpy as np
import pyarrow as pa

from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.numbers import CellError, Notation, narrow, refuse
from fairseq_ext.formats.tables.cell_types import (
    BYTES,
    TEXT,
    NestedValueError,
    as_text,
    is_blank,
    is_number,
    nulled,
    text_of,
    truth_values,
    widened,
    without_nan,
)
from fairseq_ext.formats.tables.features import Feature, ImageFeature

Shape = tuple[int | None, ...] | None

MISSING = "the value is missing"


class Converter:
    """Converts one column of one file, raising ``CellError`` at a bad cell.

    Each batch goes through ``prepare`` and then ``convert``.

    Args:
        has_blanks: Whether the format, like CSV, has no other way to leave a cell out.
        required: Whether a blank cell is a missing value even in a field of text.
        least: A type to widen the result to, so that all files of a table share it.

    Attributes:
        has_changed: Whether the batches of this pass differ in type, so that the file
            must be read again.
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

    @property
    def parses_lists(self) -> bool:
        """Whether the feature has a shape, so that a cell of text is read as a list."""
        return isinstance(self._feature, Feature) and bool(self._feature.shape)

    def settle(self) -> bool:
        """End a pass over the file. Return whether its types and notation held."""
        if not self.notation.settle() or self._is_rereading:
            self._result, self.has_changed = self._least, True
        has_held = not self.has_changed
        self.has_changed = self._is_rereading = self._has_results = False
        return has_held

    def prepare(self, cells: pa.Array, untyped: bool) -> pa.Array:
        """Return the cells in the column's type so far, null where one is missing."""
        feature, default = self._feature, getattr(self._feature, "default", None)
        dtype, shape = getattr(feature, "dtype", "bytes"), getattr(feature, "shape", ())
        if dtype == "str":
            cells = without_nan(cells)
        before = self._given or (cells.type, untyped)
        kind = widened(before[0], cells.type) or TEXT
        if kind == TEXT:
            cells = as_text(cells, lists_as_json=self.parses_lists)
        else:
            cells = cells.cast(kind, safe=False)
        may_be_text = dtype in (None, "str") and not shape
        blank = is_blank(cells) if self._has_blanks else None
        if blank is not None and (
            self._required or default is not None or not may_be_text
        ):
            cells, blank = nulled(cells, blank), None
        if default is not None and cells.null_count:
            cells = _filled(cells, default, self.parses_lists)
            kind = kind if pa.types.is_null(kind) else cells.type
        given = kind, untyped or before[1]
        if self._given and (
            given[0] != before[0] or (kind == TEXT and given != before)
        ):
            self.has_changed = self._is_rereading = True
        self._given = given
        self._see(cells, dtype, shape)
        if blank is not None and dtype is None and self._holds_numbers():
            return nulled(cells, blank)
        return cells

    def _see(self, cells: pa.Array, dtype: str | None, shape: Shape) -> None:
        """Let the notation learn from the cells that will be parsed as numbers."""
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
            keep = dtype == "bytes" and cells.type == BYTES
            return (
                cells
                if keep
                else as_text(cells).cast(TEXT if dtype == "str" else BYTES)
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
        lists = cells
        if not pa.types.is_large_list(cells.type):
            lists = _parsed_lists(cells, holds_lists=len(shape or ()) > 1)
        lengths = np.asarray(lists.value_lengths())
        if shape and shape[0] is not None:
            problem = f"{{}} does not have {shape[0]} values. Correct it, or the shape"
            refuse(cells, lengths != shape[0], problem)
        offsets = offsets_of(lengths)
        try:
            items, inner = lists.flatten(), shape and shape[1:]
            items = without_nan(items) if dtype == "str" else items
            self._see(items, dtype, inner)
            values = self._convert(items, dtype, inner)
        except CellError as error:
            row = int(offsets.searchsorted(error.row, "right")) - 1
            if isinstance(error, NestedValueError) and shape is None:
                raise NestedValueError(row, cells[row].as_py()) from None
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


def _refuse_missing(cells: pa.Array) -> None:
    if cells.null_count:
        fix = "Fill it in or, to drop and count such rows, give `bad_rows: skip`"
        refuse(cells, cells.is_null(), f"{MISSING}. {fix}")


def _filled(cells: pa.Array, default: object, parses_lists: bool) -> pa.Array:
    if pa.types.is_null(cells.type):
        return pa.array([text_of(default)] * len(cells), TEXT)
    if cells.type != TEXT:
        try:
            filler = pa.scalar(default, cells.type)
            if filler.as_py() == default:
                return cells.fill_null(filler)
        except (pa.ArrowException, OverflowError):
            pass  # It does not fit the column's type, but both fit text.
    return as_text(cells, lists_as_json=parses_lists).fill_null(text_of(default))


def _parsed_lists(cells: pa.Array, holds_lists: bool) -> pa.Array:
    """Parse cells such as ``[1, 2]`` and ``1 2`` into lists of text."""
    rows = []
    for row, text in enumerate(as_text(cells).to_pylist()):
        if not text.lstrip().startswith("["):
            rows.append(text.split())
            continue
        try:
            items = json.loads(text)
        except (ValueError, RecursionError):
            problem = f"{text!r:.60} is not a list. Write it as [1, 2, 3] or 1 2 3"
            raise CellError(row, problem) from None
        for item in items:
            if isinstance(item, dict if holds_lists else (dict, list)):
                raise CellError(row, str(NestedValueError(row, item)))
        rows.append(list(map(text_of, items)))
    return pa.array(rows, pa.large_list(TEXT))
