"""Numbers as people and spreadsheets write them, a batch of cells at a time."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_INTEGER = r"-?\d+"
_PLAIN = r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_THOUSANDS_GAPS = " \u00a0\u202f\u2009'\u2019"
_ABSENT = r"(?i)|-|nan|n/?a|null|-?inf(inity)?|#[\w/]+[!?]|#n/a"
_MARKS = {".": ",", ",": "."}  # Each decimal mark's thousands mark.


class CellError(ValueError):
    """A fault in one cell of a batch. The caller adds the file and the line."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = int(row)


def refuse(cells: pa.Array, faulty: np.ndarray | pa.BooleanArray, problem: str) -> None:
    """Raise for the first cell that ``faulty`` marks. ``{}`` stands for its value."""
    rows = np.flatnonzero(np.asarray(faulty))
    if len(rows):
        value = f"{cells[int(rows[0])].as_py()!r:.60}"
        raise CellError(rows[0], problem.replace("{}", value))


def check_decimal(decimal: str | None) -> None:
    if decimal not in (None, *_MARKS):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")


def is_numeric(cells: pa.Array) -> np.ndarray:
    return _matches(_trimmed(cells), f"{_pattern('.')}|{_pattern(',')}")


def is_absent(cells: pa.Array) -> np.ndarray:
    """Mark what people write in place of a number, such as n/a."""
    return _matches(_trimmed(cells), _ABSENT)


class Verdict(NamedTuple):
    """The conclusions about a column's numbers."""

    #: The decimal marks that fit the column best: one, or both.
    marks: tuple[str, ...]
    #: Whether the cells are meant as numbers, even if a few are not. One "n/a" among
    #: scores must be an error, or else every score would become a class name.
    holds_numbers: bool
    #: Whether some cells would change as numbers, as 007 and a 20-digit id would.
    has_codes: bool


class Notation:
    """How one column of one file writes numbers, learnt batch by batch.

    The verdict is fixed when it is first needed, from the cells seen until then. At the
    end of the file, ``settle`` says whether the later cells agree with it.

    Args:
        decimal: The decimal mark. By default, the only one that fits every cell.
        delimiter: The file's delimiter. If it is a semicolon, 1.234 may be 1234.
    """

    def __init__(self, decimal: str | None, delimiter: str | None = None) -> None:
        self._marks = tuple(decimal or _MARKS)
        self._prefers_point = not decimal and delimiter != ";"
        self._counts: Counter[str] = Counter()
        self._verdict: Verdict | None = None

    @property
    def is_used(self) -> bool:
        return self._verdict is not None

    def see(self, cells: pa.Array) -> None:
        """Count the kinds of number in some cells of text, which have no nulls."""
        text = _trimmed(cells)
        # An integer is plain, and fits both marks. So each pattern gets fewer cells.
        is_integer = _matches(text, _INTEGER)
        integers, others = text.filter(is_integer), text.filter(~is_integer)
        fits = {mark: _matches(others, _pattern(mark)) for mark in _MARKS}
        numeric = fits["."] | fits[","]
        plain = _matches(others.filter(fits["."]), _PLAIN)
        for kind, marks in {**fits, "numeric": numeric, "plain": plain}.items():
            self._counts[kind] += len(integers) + int(marks.sum())
        self._counts.update(
            integer=len(integers),
            code=int(_matches(integers, r"0\d+|-?\d{19,}").sum()),
            absent=int(_matches(others.filter(~numeric), _ABSENT).sum()),
            all=len(text),
        )

    def _verdict_so_far(self) -> Verdict:
        counts, marks = self._counts, self._marks
        numeric, cells = counts["numeric"], counts["all"]
        if self._prefers_point and counts["plain"] == numeric:
            marks = (".",)
        best = max(counts[mark] for mark in marks)
        holds_numbers = numeric + counts["absent"] == cells or (
            counts["integer"] < numeric and 2 * numeric > cells
        )
        return Verdict(
            tuple(mark for mark in marks if counts[mark] == best),
            holds_numbers and numeric > 0,
            counts["code"] > 0,
        )

    @property
    def verdict(self) -> Verdict:
        self._verdict = self._verdict or self._verdict_so_far()
        return self._verdict

    def settle(self) -> bool:
        """End a pass over the column. Return whether the verdict in use was right."""
        used, final = self._verdict, self._verdict_so_far()
        self._counts, self._verdict = Counter(), final if used else None
        return used in (None, final)

    def parse(self, cells: pa.Array) -> np.ndarray:
        """Return int64 if all cells are integers that fit, else float64."""
        text, marks = _trimmed(cells), self.verdict.marks
        if not _matches(text, _INTEGER).all():
            self._check(cells, text, marks)
            text = _replaced(text, f"[{_MARKS[marks[0]]}{_THOUSANDS_GAPS}]", "")
            text = pc.replace_substring(text, marks[0], ".")
        try:
            return np.asarray(text.cast(pa.int64()))
        except pa.ArrowInvalid:
            values = np.asarray(text.cast(pa.float64()))
        refuse(cells, ~np.isfinite(values), "{} is too large. Correct it")
        return values

    def _check(self, cells: pa.Array, text: pa.Array, marks: tuple[str, ...]) -> None:
        fits = _matches(text, _pattern(marks[0]))
        if not fits.all():
            either = _matches(text, "|".join(map(_pattern, self._marks)))
            refuse(cells, ~either, "{} is not a number. Correct it")
            problem = "{} has another decimal mark than other values"
            refuse(cells, ~fits, f"{problem}. Use the same in all")
        if len(marks) > 1:
            refuse(
                cells,
                pc.match_substring_regex(text, "[.,]"),
                "in {} the mark may set off decimals or thousands. Name the decimal "
                "mark (decimal='.' or decimal=','), or save the numbers as in 1234.5",
            )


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
            # Above 2**53, a float may differ from the integer that was written.
            low, high = max(low, 1 - 2**53), min(high, 2**53 - 1)
        exact = values.astype(np.float64) if values.dtype.kind in "fb" else values
        outside = (exact < low) | (exact > high)
    refuse(cells, outside, f"{{}} is out of range for {dtype}. Correct it")
    return values.astype(dtype)


def _trimmed(cells: pa.Array) -> pa.Array:
    text = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\u2212", "-")
    return _replaced(text, r"^\+([\d.,])", r"\1")


def _replaced(text: pa.Array, pattern: str, replacement: str) -> pa.Array:
    """Look before replacing, which is slow even where there is no match."""
    if not pc.any(pc.match_substring_regex(text, pattern)).as_py():
        return text
    return pc.replace_substring_regex(text, pattern, replacement)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, f"^({pattern})$"))


def _pattern(mark: str) -> str:
    grouped = rf"-?[1-9]\d?\d?([{_MARKS[mark]}{_THOUSANDS_GAPS}]\d\d\d)+([{mark}]\d+)?"
    return _PLAIN.replace(r"\.", f"[{mark}]") + "|" + grouped
