"""``where``: keeping the rows whose columns match."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.rules import exact
from fairseq_ext.formats.numbers import (
    CellError,
    Notation,
    is_absent,
    is_numeric,
    refuse,
)
from fairseq_ext.formats.tables.cell_types import (
    TEXT,
    NestedValueError,
    as_text,
    is_blank,
    is_number,
    text_of,
    truth_values,
    without_nan,
)

_BOUNDS = {"min": np.greater_equal, "max": np.less_equal}
_SHARES = ("top", "bottom")
#: The keys of a test that take a number.
NUMBER_KEYS = (*_BOUNDS, *_SHARES)
_KEYS = "`min`, `max`, `top`, `bottom` or `not`"

#: A value, any of a list of tests, or a mapping with `NUMBER_KEYS` and `not`.
Test = str | float | bool | None | list["Test"] | dict[str, "Test"]


def checked_test(test: object) -> Test:
    """Return a user's test in one fixed order, as it goes into cache keys."""
    if isinstance(test, Mapping):
        if not test or set(test) - {*NUMBER_KEYS, "not"}:
            raise ValueError(f"a test has {_KEYS}, but is {test!r}")
        checked = {key: checked_test(test[key]) for key in sorted(test)}
        for key in set(checked) & set(NUMBER_KEYS):
            if type(checked[key]) not in (int, float):
                raise ValueError(f"`{key}` must be a number, not {test[key]!r}")
            if key in _SHARES and not 0 < test[key] <= 1:
                raise ValueError(
                    f"`{key}` is a share of the rows, above 0 and at most 1, as in "
                    f"0.5 for half. It cannot be {test[key]!r}"
                )
        if test.get("min", -np.inf) > test.get("max", np.inf):
            raise ValueError(f"`min` is more than `max` in {test!r}")
        return checked
    if isinstance(test, (list, tuple, set, frozenset)) and test:
        return sorted(map(checked_test, test), key=repr)
    test = test.item() if isinstance(test, np.generic) else test
    if test is None or isinstance(test, (str, int, float)):
        return test
    raise ValueError(f"{test!r:.60} is no test. Give a value, a list, {_KEYS}")


def is_ranked(test: Test) -> bool:
    """Say whether a test has ``top`` or ``bottom``, and so needs the whole column."""
    if isinstance(test, dict):
        return any(key in test for key in _SHARES) or is_ranked(test.get("not"))
    return isinstance(test, list) and any(map(is_ranked, test))


def numbers_in(
    cells: pa.Array, notation: Notation, *, strict: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a number for each cell, and which of the cells really hold one."""
    if is_number(cells.type):
        zero = pa.scalar(0).cast(cells.type)
        return np.asarray(cells.fill_null(zero)), np.asarray(cells.is_valid())
    text = as_text(cells).fill_null("")
    known = is_numeric(text)
    if strict and not known.all():
        problem = "{} is not a number, so `where` cannot compare it. Correct it"
        refuse(cells, ~known & ~is_absent(text), problem)
    text = pc.if_else(pa.array(known), text, pa.scalar("0", TEXT))
    notation.see(text)
    return notation.parse(text), known


class Ranks(NamedTuple):
    """Where some rows stand among the ``total`` rows of a table that have a value."""

    #: 0 for the lowest value, and -1 for none. Of equal values, the first is highest.
    by_row: np.ndarray
    total: int

    def take(self, rows: np.ndarray | slice) -> Ranks:
        return Ranks(self.by_row[rows], self.total)

    def in_share(self, end: str, share: float) -> np.ndarray:
        """Mark ``top`` or ``bottom``. Shares that add up to 1 have each row once."""
        if end == "top":
            return self.by_row >= math.floor((1 - exact(share, end)) * self.total)
        cut = math.floor(exact(share, end) * self.total)
        return (self.by_row >= 0) & (self.by_row < cut)


def _normalized(cells: pa.Array) -> pa.Array:
    """Return text without letter case, Unicode form or spaces around it."""
    return pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKD")))


class _Values(NamedTuple):
    """The single values in some cells: each cell's own, or the items of its list."""

    items: pa.Array
    #: Where each cell's items start, if any cell is a list. Each has at least one.
    starts: np.ndarray | None
    #: The cells' ranks, if the test needs them.
    ranks: Ranks | None

    def any_by_cell(self, matches: np.ndarray) -> np.ndarray:
        if self.starts is None or not len(matches):
            return matches
        by_cell: np.ndarray = np.logical_or.reduceat(matches, self.starts)
        return by_cell


class Condition:
    """Tests one column of one file.

    A missing cell equals null, and nothing else. A list matches if one of its items
    does. An object can only be compared with null.
    """

    def __init__(self, test: Test, notation: Notation) -> None:
        self._test, self.notation = test, notation

    def __call__(
        self, cells: pa.Array, is_json: np.ndarray | None, ranks: Ranks | None
    ) -> np.ndarray:
        """Mark the cells that match. ``is_json`` is the batch's ``nested`` mask."""
        if is_json is None and not pa.types.is_nested(cells.type):
            return self._matches(_Values(without_nan(cells), None, ranks), self._test)
        items, starts = self._items(cells, is_json)
        try:
            return self._matches(_Values(items, starts, ranks), self._test)
        except CellError as error:
            row = int(starts.searchsorted(error.row, "right")) - 1
            raise CellError(row, str(error)) from None

    def _items(
        self, cells: pa.Array, is_json: np.ndarray | None
    ) -> tuple[pa.Array, np.ndarray]:
        items: list[str | None] = []
        starts = np.empty(len(cells), np.int64)
        for row, cell in enumerate(cells.to_pylist()):
            value = json.loads(cell) if is_json is not None and is_json[row] else cell
            listed = (value or [None]) if isinstance(value, list) else [value]
            is_nested = any(isinstance(item, (dict, list, tuple)) for item in listed)
            if is_nested and self._test not in (None, {"not": None}):
                raise NestedValueError(row, value)
            starts[row] = len(items)
            items += map(text_of, listed)
        return pa.array(items, TEXT), starts

    def _matches(self, values: _Values, test: Test) -> np.ndarray:
        if not isinstance(test, dict):
            return self._is_among(values, test if isinstance(test, list) else [test])
        in_range = np.ones(len(values.items), bool)
        if bounds := [key for key in _BOUNDS if key in test]:
            numbers, known = numbers_in(values.items, self.notation, strict=True)
            for key in bounds:
                in_range &= known & _BOUNDS[key](numbers, cast(float, test[key]))
        matches = values.any_by_cell(in_range)
        for end in _SHARES:
            if end in test and values.ranks is not None:
                matches &= values.ranks.in_share(end, cast(float, test[end]))
        if "not" in test:
            matches &= ~self._matches(values, test["not"])
        return matches

    def _is_among(self, values: _Values, tests: list[Test]) -> np.ndarray:
        cells = values.items
        equals = np.zeros(len(cells), bool)
        if texts := [test for test in tests if isinstance(test, str)]:
            wanted = _normalized(pa.array(texts, TEXT))
            equals |= np.asarray(pc.is_in(_normalized(as_text(cells)), wanted))
        if wanted_numbers := [test for test in tests if type(test) in (int, float)]:
            numbers, known = numbers_in(cells, self.notation, strict=False)
            # A float32 cell of 0.1 is not the float64 0.1.
            kind = numbers.dtype if numbers.dtype.kind == "f" else None
            equals |= known & np.isin(numbers, np.array(wanted_numbers, kind))
        for test in tests:
            if test is None:
                equals |= is_blank(as_text(cells))
            elif isinstance(test, bool):
                found = pc.equal(truth_values(cells), test)
                equals |= np.asarray(found.fill_null(False))
        matches = values.any_by_cell(equals)
        for test in tests:
            if isinstance(test, (dict, list)):
                matches |= self._matches(values, test)
        return matches
