"""Cutting CSV and TSV into cells, and telling how a file is cut.

Python's ``csv`` does the cutting: unlike Arrow's reader it counts lines, and it
refuses a quote that is never closed.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.readers.columns import TableOptions, folded
from fairseq_ext.readers.lines import MAX_LINE_CHARACTERS, read_lines

SAMPLE_LINES = 100
_DELIMITERS = ",;\t|"
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_TAB_RECORD = re.compile(rf'(?:{_QUOTED}|[^"\t\n]*)(?:\t(?:{_QUOTED}|[^"\t\n]*))*')

#: The line where a row starts, and its cells.
Record = tuple[int, list[str]]


class Dialect(NamedTuple):
    """How a file is cut into cells."""

    delimiter: str
    quoting: bool
    #: Whether a space follows each delimiter.
    spaced: bool = False
    skip_lines: int = 0


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def has_names(cells: list[str], names: Sequence[str]) -> bool:
    return bool(names) and set(map(folded, names)) <= set(map(folded, cells))


def read_records(
    path: Path, dialect: Dialect, encoding: str | None
) -> Iterator[Record]:
    """Yield every row, blank ones too."""
    lines = read_lines(path, encoding=encoding)
    return _cut(itertools.islice(lines, dialect.skip_lines, None), dialect, path)


def _cut(lines: Iterable[str], dialect: Dialect, path: Path) -> Iterator[Record]:
    start = first = dialect.skip_lines + 1
    if not dialect.quoting:
        yield from enumerate((line.split(dialect.delimiter) for line in lines), first)
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    try:
        for cells in reader:
            yield start, cells
            start = first + reader.line_num
    except csv.Error as error:
        cause = (
            "a stray CR" if "new-line" in str(error) else "a stray or unclosed quote"
        )
        raise ValueError(
            f"{path}, line {start}: this row has {cause}. Put the cell in quotes and "
            "double the quotes inside it, or give quoting=False if quotes are just text"
        ) from None


def find_dialect(path: Path, options: TableOptions, names: Sequence[str]) -> Dialect:
    """Work out what ``options`` leave open. ``names`` must be in the header."""
    skip, delimiter = options.skip_lines, options.delimiter
    lines = read_lines(path, encoding=options.encoding)
    sample = list(itertools.islice(lines, skip, skip + SAMPLE_LINES))
    if hint := re.fullmatch(r'(?i)"?sep=(.)"?[,;\t ]*', sample[0] if sample else ""):
        skip, delimiter, sample = skip + 1, delimiter or hint[1], sample[1:]
    if delimiter is None:
        delimiter = _choose_delimiter(path, sample, options, names)
    quoting = options.quoting
    if quoting is None:
        lines = itertools.islice(
            read_lines(path, encoding=options.encoding), skip, None
        )
        quoting = delimiter != "\t" or _spreadsheet_quoted(lines, options.header)
    split = [line.split(delimiter) for line in sample if delimiter in line]
    spaced = delimiter not in "\t " and all(
        cell[:1] in (" ", "") for cells in split[:1] for cell in cells[1:]
    )
    # Without a header, the first row's space may be its own.
    spaced = spaced and bool(split) and all(" " in cells[1][:1] for cells in split[:3])
    return Dialect(delimiter, quoting, spaced and quoting, skip)


def _choose_delimiter(
    path: Path, sample: list[str], options: TableOptions, names: Sequence[str]
) -> str:
    usual = "\t" if options.format == "tsv" else ","
    tables = {d: _sample_rows(path, sample, d) for d in usual + _DELIMITERS}
    if names:
        for row in range(len(sample)):
            for delimiter, rows in tables.items():
                if row < len(rows) and has_names(rows[row], names):
                    return delimiter
    # With no names to go by, commas in a TSV of one column are text.
    if usual == "\t" and not names:
        return usual
    even = [d for d, rows in tables.items() if _is_even(rows)]
    if not even:
        widths = {d: [len(row) > 1 for row in rows] for d, rows in tables.items()}
        best = max(widths, key=lambda d: (widths[d][:1], sum(widths[d])))
        return best if 2 * sum(widths[best]) > len(widths[best]) else usual
    if len(even) > 1:
        raise ValueError(
            f"{path}, line {options.skip_lines + 1}: cells may be separated by "
            f"{even[0]!r} or by {even[1]!r}. Name the delimiter, or add a header"
        )
    return even[0]


def _sample_rows(path: Path, sample: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == "\t":
        rows = [[cell.strip('"') for cell in line.split("\t")] for line in sample]
    else:
        lines = (line.replace("\r", " ") + "\n" for line in sample)
        try:
            csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
            rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return []
    # The sample may end in the middle of a row.
    rows = rows[:-1] if len(sample) >= SAMPLE_LINES - 1 and len(rows) > 1 else rows
    return [row for row in rows if not is_blank(row)]


def _is_even(rows: list[list[str]]) -> bool:
    widths = set(map(len, rows))
    return len(widths) == 1 and widths != {1}


def _spreadsheet_quoted(lines: Iterator[str], header: bool) -> bool:
    """Say whether the quotes in a TSV are a spreadsheet's, and not the text's own.

    They are if every quote in the file is where a spreadsheet would put it, and
    something shows that one was at work: a doubled quote, a quoted header, quotes
    around every cell, or rows that have their cells only when read that way.
    """
    shown, rows, all_quoted, width = False, 0, True, 0
    for line in lines:
        if not line.strip():
            continue
        rows += 1
        width = width or line.count("\t")
        if '"' not in line:
            all_quoted = False
            continue
        parts = _until_closed(line, lines)
        record = "\n".join(parts)
        if not _TAB_RECORD.fullmatch(record):
            return False
        all_quoted = all_quoted and not re.sub(_QUOTED, "", record).strip("\t")
        shown = (
            shown
            or (header and rows == 1)
            or any('"' in cell[1:-1] for cell in re.findall(_QUOTED, record))
            or any(part.count("\t") != width for part in parts)
        )
    return shown or (all_quoted and rows > 1 and width > 0)


def _until_closed(line: str, lines: Iterator[str]) -> list[str]:
    parts, quotes, size = [line], line.count('"'), len(line)
    while quotes % 2 and size < MAX_LINE_CHARACTERS:
        if (more := next(lines, None)) is None:
            break
        parts.append(more)
        quotes, size = quotes + more.count('"'), size + len(more) + 1
    return parts
