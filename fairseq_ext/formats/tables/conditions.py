"""``where``: keeping the rows whose columns match."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.formats.numbers import Notation, is_absent, is_numeric, refuse
from fairseq_ext.formats.tables.columns import TEXT, is_blank
from fairseq_ext.formats.tables.conversion import as_text, is_number, truth_values

_BOUNDS = {"min": np.greater_equal, "max": np.less_equal}


def checked_test(test: Any) -> Any:
    """Return a test as values that JSON can hold, or raise if it is none."""
    if isinstance(test, Mapping):
        if not test or set(test) - {*_BOUNDS, "not"}:
            raise ValueError(f"a test has `min`, `max` or `not`, but is {test!r}")
        checked = {key: checked_test(test[key]) for key in sorted(test)}
        for key in set(checked) & set(_BOUNDS):
            if type(checked[key]) not in (int, float):
                raise ValueError(f"`{key}` must be a number, not {test[key]!r}")
        if checked.get("min", -np.inf) > checked.get("max", np.inf):
            raise ValueError(f"`min` is more than `max` in {test!r}")
        return checked
    if isinstance(test, (list, tuple, set, frozenset)) and test:
        return sorted(map(checked_test, test), key=repr)
    test = test.item() if isinstance(test, np.generic) else test
    if test is None or isinstance(test, (str, int, float)):
        return test
    raise ValueError(
        f"{test!r:.60} is no test. Give a value, a list, `min`, `max` or `not`"
    )


def _plain(cells: pa.Array) -> pa.Array:
    """Return text without letter case, Unicode form or spaces around it."""
    return pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKD")))


class Condition:
    """Tests one column of one file. A missing cell equals null, and nothing else."""

    def __init__(self, test: Any, notation: Notation) -> None:
        self._test, self.notation = test, notation

    def __call__(self, cells: pa.Array) -> np.ndarray:
        return self._matches(cells, self._test)

    def _matches(self, cells: pa.Array, test: Any) -> np.ndarray:
        if not isinstance(test, dict):
            return self._is_among(cells, test if isinstance(test, list) else [test])
        matches = np.ones(len(cells), bool)
        if "not" in test:
            matches &= ~self._matches(cells, test["not"])
        if bounds := [key for key in _BOUNDS if key in test]:
            values, known = self._numbers(cells, strict=True)
            for key in bounds:
                matches &= known & _BOUNDS[key](values, test[key])
        return matches

    def _is_among(self, cells: pa.Array, tests: list[Any]) -> np.ndarray:
        matches = np.zeros(len(cells), bool)
        if texts := [test for test in tests if isinstance(test, str)]:
            wanted = _plain(pa.array(texts, TEXT))
            matches |= np.asarray(pc.is_in(_plain(as_text(cells)), wanted))
        if numbers := [test for test in tests if type(test) in (int, float)]:
            values, known = self._numbers(cells, strict=False)
            # A float32 cell of 0.1 is not the float64 0.1.
            kind = values.dtype if values.dtype.kind == "f" else None
            matches |= known & np.isin(values, np.array(numbers, kind))
        for test in tests:
            if test is None:
                matches |= is_blank(as_text(cells))
            elif isinstance(test, bool):
                found = pc.equal(truth_values(cells), test)
                matches |= np.asarray(found.fill_null(False))
            elif isinstance(test, (dict, list)):
                matches |= self._matches(cells, test)
        return matches

    def _numbers(self, cells: pa.Array, strict: bool) -> tuple[np.ndarray, np.ndarray]:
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
        self.notation.see(text)
        return self.notation.parse(text), known
