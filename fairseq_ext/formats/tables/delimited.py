"""CSV and TSV: finding the header, and the rows that fit it."""

from __future__ import annotations

import itertools
import logging
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.errors import printable
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.tables.cell_types import is_blank
from fairseq_ext.formats.tables.column_names import bare, find_column
from fairseq_ext.formats.tables.dialects import (
    SAMPLE_LINES,
    find_dialect,
    has_names,
    is_blank_row,
)
from fairseq_ext.formats.tables.reading import Batch, Batches, Reading
from fairseq_ext.formats.tables.splitting import Cells, Dialect, read_cells

logger = logging.getLogger(__name__)

_TITLE_FIX = "If a title is above the header, remove it or give skip_lines"

#: The line where a row starts, and its cells.
Record = tuple[int, list[str]]


def read_delimited(reading: Reading) -> Batches:
    """Yield columns as text, each cell as it was typed."""
    has_header, is_whole = reading.options.header is not False, reading.wanted is None
    asked = [*(reading.wanted or ()), *reading.tested]
    names = [column for column in asked if isinstance(column, str)]
    if names and not has_header:
        raise ValueError(
            f"{reading.path} is read without a header, so no column is named "
            f"{names[0]!r}. Give its position, from 0"
        )
    dialect = find_dialect(reading, names)
    reading.delimiter = dialect.delimiter
    head = _first_rows(reading, dialect)
    top = _header_row(reading, head, names)
    header = [cell.strip() if has_header else "" for cell in top[1]]
    # Spreadsheets leave unnamed, empty columns on the right.
    known = max(at for at, cell in enumerate(top[1]) if cell.strip()) + 1
    if is_whole:
        header = [name or str(at) for at, name in enumerate(header[:known])]
    elif not has_header:
        known, header = len(header), list(map(str, range(len(header))))
    where = reading.at(top[0])
    if len(top[1]) == 1 and any(isinstance(c, int) and c for c in asked):
        raise ValueError(
            f"{where}: there is no {dialect.delimiter!r} in {top[1][0][:60]!r}, so it "
            f"has one column. If another mark is between cells, give `delimiter`. "
            f"{_TITLE_FIX}"
        )
    positions = {c: find_column(c, header, where) for c in reading.columns(header)}
    rows = _Rows(reading, top, max(known, max(positions.values()) + 1))
    for cells in read_cells(reading, dialect, reading.progress):
        kept, is_empty = rows.good(cells)
        starts, flat = np.asarray(cells.rows.offsets)[kept], cells.rows.values
        columns = {
            column: flat.take(pa.array(starts + at, mask=is_empty))
            for column, at in positions.items()
        }
        yield Batch(columns, cells.lines[kept], set(columns))


def _first_rows(reading: Reading, dialect: Dialect) -> list[Record]:
    """Return the first rows, from the first that is not blank."""
    records = (
        (int(line), row.as_py())
        for cells in read_cells(reading, dialect)
        for line, row in zip(cells.lines, cells.rows, strict=True)
    )
    filled = itertools.dropwhile(lambda record: is_blank_row(record[1]), records)
    head = list(itertools.islice(filled, SAMPLE_LINES))
    if not head:
        raise reading.empty()
    return head


def _header_row(reading: Reading, head: list[Record], names: Sequence[str]) -> Record:
    """Return the header or, if there is none, the row that tells the table's width."""
    if reading.options.header is False:
        filled = [record for record in head if not is_blank_row(record[1])]
        usual = statistics.mode(len(cells) for _, cells in filled)
        # The first row may be as bad as any other.
        fit = (r for r in filled if len(r[1]) == usual or not reading.skips_bad_rows)
        return next(fit)
    if names:
        found = (at for at, (_, cells) in enumerate(head) if has_names(cells, names))
        start = next(found, 0)
        _check_is_title(reading, head[:start], head[start])
    else:
        if reading.options.header is None and reading.wanted is not None:
            _check_is_header(reading, head[0])
        start = _after_title(reading.path, head)
    if start:
        path = printable(str(reading.path))
        logger.info("%s: the header is on line %d", path, head[start][0])
    return head[start]


def _check_is_title(reading: Reading, above: list[Record], header: Record) -> None:
    """Raise if what is just above the header has as many values, as a row would."""
    width = sum(bool(cell.strip()) for cell in header[1])
    for line, cells in above[-1:]:
        if sum(bool(cell.strip()) for cell in cells) == width > 1:
            raise ValueError(
                f"{reading.at(line)} looks like a row, but the header comes after it. "
                f"Move the header to the top, or give `skip_lines: {header[0] - 1}`"
            )


def _check_is_header(reading: Reading, first: Record) -> None:
    """Raise unless the wanted cells of the first row are the fields' own names."""
    line, cells = first
    found = {bare(cell) for at, cell in enumerate(cells) if at in reading.fields}
    if found != set(map(bare, reading.fields.values())):
        text = (reading.delimiter or "").join(cells)
        raise ValueError(
            f"{reading.at(line)}: the columns are given by position, so nothing shows "
            f"whether {text[:60]!r} is a header. If it is a row, give `header: false`; "
            "if not, `header: true`"
        )


def _after_title(path: Path, head: list[Record]) -> int:
    """Return where the header is, when no column is asked for by name."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in head]
    start = next((at for at, count in enumerate(filled) if count > 1), 0)
    if not start or filled[start - 1]:
        start = 0
    line, cells = head[start]
    for at, name in enumerate(cells):
        below = (row[at] for _, row in head[start + 1 :] if at < len(row))
        # pandas leaves the first column, its index, without a name.
        if at and not name.strip() and any(map(str.strip, below)):
            raise ValueError(
                f"{path}, line {line}: column {at} (from 0) has values but no name. "
                f"{_TITLE_FIX}"
            )
    return start


class _Rows:
    """Finds the good rows: not blank, and with no value past the ``known`` columns."""

    def __init__(self, reading: Reading, top: Record, known: int) -> None:
        self._reading, self._top, self._known = reading, top, known
        self._header_line = 0 if reading.options.header is False else top[0]
        self._first_width = self._empty_lines = 0
        #: In a table of one column: the blank lines since the last value.
        self._gaps: list[int] = []

    def good(self, cells: Cells) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the positions of the good rows, having rejected the bad ones.

        With ``keeps_blank_rows``, a mask of those that are blank comes second.
        """
        keeps_blank_rows = self._reading.options.keeps_blank_rows
        line, header = self._top
        bounds = np.asarray(cells.rows.offsets)
        starts, ends = bounds[:-1], bounds[1:]
        is_filled = ~is_blank(cells.rows.values)
        if keeps_blank_rows:  # pandas writes "" for a lone missing value, also in TSV.
            is_filled &= np.asarray(pc.not_equal(cells.rows.values, '""'))
        widths, before = ends - starts, offsets_of(is_filled)
        is_row = before[ends] > before[starts]
        if len(header) == 1 and not keeps_blank_rows:
            is_row |= np.isin(cells.lines, cells.empty_cells)
            self._check_gaps(cells.lines, is_row)
        is_row &= cells.lines > self._header_line
        if self._header_line and len(header) > 1:
            as_wide = is_row & (widths == len(header))
            is_row[self._repeated_headers(cells, as_wide)] = False
        # An unquoted delimiter in a cell pushes a value past the last named column.
        is_pushed = before[ends] > before[np.minimum(starts + self._known, ends)]
        is_good = is_row & ~is_pushed & (widths >= self._known)
        # Some programs end every row, or just the header, with a delimiter.
        if not self._first_width and is_good.any():
            self._first_width = widths[is_good][0] if self._header_line else len(header)
        is_good &= (widths == len(header)) | (widths == self._first_width)
        bad = np.flatnonzero(is_row & ~is_good)
        for at in bad[:1]:
            self._reading.leave_out(
                f"{self._reading.at(cells.lines[at])}: this row has {widths[at]} "
                f"cells, but line {line} has "
                f"{self._known if is_pushed[at] else len(header)}. Look for a missing "
                f"cell, or a delimiter or line break inside one. {_TITLE_FIX}",
                cells.lines[bad].tolist(),
            )
        if not keeps_blank_rows:
            return np.flatnonzero(is_good), None
        is_blank_line = ~is_row & (cells.lines > self._header_line)
        self._count_empty_last_lines(is_blank_line & (widths <= 1))
        kept = np.flatnonzero(is_good | is_blank_line)
        return kept, is_blank_line[kept]

    def _count_empty_last_lines(self, is_empty: np.ndarray) -> None:
        """If empty lines stand among the rows too, the last ones may well be rows."""
        self._empty_lines += int(is_empty.sum())
        last = int(np.append(is_empty[::-1], False).argmin())
        if is_empty.all():
            last += self._reading.empty_last_lines
        self._reading.empty_last_lines = last if last == self._empty_lines else 0

    def _repeated_headers(self, cells: Cells, candidates: np.ndarray) -> np.ndarray:
        rows, header = np.flatnonzero(candidates), self._top[1]
        for at, name in enumerate(header):
            found = cells.rows.values.take(np.asarray(cells.rows.offsets)[rows] + at)
            rows = rows[np.asarray(pc.equal(found, pa.scalar(name, found.type)))]
        for line in cells.lines[rows[:1]]:
            fault = f"{self._reading.at(line)}: the header again. Remove this line"
            self._reading.leave_out(fault, cells.lines[rows].tolist())
        return rows

    def _check_gaps(self, lines: np.ndarray, is_row: np.ndarray) -> None:
        """Reject blank lines once a value follows. At the end they are fine."""
        last = lines[is_row].max(initial=0)
        blank = lines[~is_row & (lines > self._top[0])]
        inside = blank[blank < last]
        if last and (gaps := self._gaps + inside.tolist()):
            self._reading.leave_out(
                f"{self._reading.at(gaps[0])}: in a table of one column, a blank line "
                "may be a missing value. Fill it in or remove it",
                gaps,
            )
            self._gaps = []
        self._gaps += blank[len(inside) :].tolist()
