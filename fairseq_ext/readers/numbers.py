"""Numbers as people and spreadsheets write them, a whole column at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_INTEGER = r"-?\d+"
_PLAIN = r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_GAPS = " \u00a0\u202f\u2009'\u2019"
_ABSENT = r"(?i)|-|nan|n/?a|null|-?inf(inity)?|#[\w/]+[!?]|#n/a"
_MARKS = {".": ",", ",": "."}  # A decimal mark, and the thousands mark beside it.


class CellError(ValueError):
    """A fault in one cell. Whoever catches it knows the file and the line."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = int(row)


def refuse(cells: pa.Array, faulty: Any, problem: str) -> None:
    """Raise for the first cell that ``faulty`` marks. ``{}`` stands for its value."""
    rows = np.flatnonzero(np.asarray(faulty))
    if len(rows):
        value = f"{cells[int(rows[0])].as_py()!r:.60}"
        raise CellError(rows[0], problem.replace("{}", value))


def check_decimal(decimal: str | None) -> None:
    if decimal not in (None, *_MARKS):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")


def holds_numbers(cells: pa.Array) -> bool:
    """Say whether text cells are meant as numbers, even if a few are not.

    One "n/a" among scores must be an error: as text, every score would be a class.
    """
    text = _trimmed(cells)
    numeric = _matches(text, f"{_pattern('.')}|{_pattern(',')}")
    if not numeric.any():
        return False
    if (numeric | _matches(text, _ABSENT)).all():
        return True
    fractions = numeric & ~_matches(text, _INTEGER)
    return bool(fractions.any() and numeric.mean() > 0.5)


def parse_numbers(
    cells: pa.Array, *, decimal: str | None = None, semicolons: bool = False
) -> np.ndarray:
    """Return int64 if all cells are integers that fit, else float64.

    Args:
        cells: Text with no nulls.
        decimal: The decimal mark. By default, the only one that fits every cell.
        semicolons: The file has semicolons between cells, as where 1.234 is 1234.
    """
    text = _trimmed(cells)
    if not _matches(text, _INTEGER).all():
        mark = _decimal_mark(cells, text, decimal, semicolons)
        text = pc.replace_substring_regex(text, f"[{_MARKS[mark]}{_GAPS}]", "")
        text = pc.replace_substring(text, mark, ".")
    try:
        return np.asarray(text.cast(pa.int64()))
    except pa.ArrowInvalid:
        values = np.asarray(text.cast(pa.float64()))
    refuse(cells, ~np.isfinite(values), "{} is too large. Correct it")
    return values


def narrow(values: np.ndarray, dtype: np.dtype, cells: pa.Array) -> np.ndarray:
    """Return numbers as ``dtype``. Only a float's last digits may be lost."""
    refuse(cells, ~np.isfinite(values), "{} is not a finite number. Correct it")
    if dtype.kind == "f":
        outside = np.abs(values.astype(np.float64)) > np.finfo(dtype).max
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if values.dtype.kind == "f":
            fix = "Correct it, or read the values as float"
            refuse(cells, values % 1 != 0, f"{{}} is not an integer. {fix}")
            # Beyond this a float may not be the integer that was written.
            low, high = max(low, 1 - 2**53), min(high, 2**53 - 1)
        exact = values.astype(np.float64) if values.dtype.kind in "fb" else values
        outside = (exact < low) | (exact > high)
    refuse(cells, outside, f"{{}} is out of range for {dtype}. Correct it")
    return values.astype(dtype)


def _trimmed(cells: pa.Array) -> pa.Array:
    text = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\u2212", "-")
    return pc.replace_substring_regex(text, r"^\+([\d.,])", r"\1")


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, f"^({pattern})$"))


def _pattern(mark: str) -> str:
    grouped = rf"-?[1-9]\d?\d?([{_MARKS[mark]}{_GAPS}]\d\d\d)+([{mark}]\d+)?"
    return _PLAIN.replace(r"\.", f"[{mark}]") + "|" + grouped


def _decimal_mark(
    cells: pa.Array, text: pa.Array, decimal: str | None, semicolons: bool
) -> str:
    if not decimal and not semicolons and _matches(text, _PLAIN).all():
        return "."
    fits = {mark: _matches(text, _pattern(mark)) for mark in decimal or _MARKS}
    marks = [mark for mark in fits if fits[mark].all()]
    if not marks:
        neither = ~np.logical_or.reduce(list(fits.values()))
        refuse(cells, neither, "{} is not a number. Correct it")
        refuse(
            cells,
            ~max(fits.values(), key=np.sum),
            "{} has another decimal mark than other values. Use the same in all",
        )
    if len(marks) > 1:
        refuse(
            cells,
            pc.match_substring_regex(text, "[.,]"),
            "in {} the mark may set off decimals or thousands. Name the decimal mark "
            "(decimal='.' or decimal=','), or save the numbers as in 1234.5",
        )
    return marks[0]
