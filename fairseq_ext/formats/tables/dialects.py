"""Detecting the delimiter and the quoting of a CSV or TSV file."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from fairseq_ext.formats.lines import MAX_LINE_CHARACTERS, without_cr
from fairseq_ext.formats.tables.column_names import bare
from fairseq_ext.formats.tables.reading import Reading
from fairseq_ext.formats.tables.splitting import (
    Dialect,
    QuoteError,
    blocks_of,
    quoted_rows,
)

SAMPLE_LINES = 100
_DELIMITERS = ",;\t|"
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_TAB_RECORD = re.compile(rf'(?:{_QUOTED}|[^"\t\n]*)(?:\t(?:{_QUOTED}|[^"\t\n]*))*')


def is_blank_row(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def has_names(cells: list[str], names: Sequence[str]) -> bool:
    return bool(names) and set(map(bare, names)) <= set(map(bare, cells))


def find_dialect(reading: Reading, names: Sequence[str]) -> Dialect:
    """Detect whatever the options do not give. The header must have ``names``."""
    options = reading.options
    skip, delimiter = options.skip_lines, options.delimiter
    lines = (without_cr(b)[:-1].split("\n") for b in blocks_of(reading, skip))
    sample = list(itertools.islice(itertools.chain.from_iterable(lines), SAMPLE_LINES))
    if hint := re.fullmatch(r'(?i)"?sep=(.)"?[,;\t ]*', sample[0] if sample else ""):
        skip, delimiter, sample = skip + 1, delimiter or hint[1], sample[1:]
    if delimiter is None:
        delimiter = _choose_delimiter(reading, sample, names)
    quoting = options.quoting
    if quoting is None:
        quoting = delimiter != "\t" or _spreadsheet_quoted(reading, skip)
    split = [line.split(delimiter) for line in sample if delimiter in line]
    spaced = delimiter not in "\t " and all(
        cell[:1] in (" ", "") for cells in split[:1] for cell in cells[1:]
    )
    # Without a header, a space in the first row alone may be part of a cell.
    spaced = spaced and bool(split) and all(" " in cells[1][:1] for cells in split[:3])
    return Dialect(delimiter, quoting, spaced and quoting, skip)


def _choose_delimiter(reading: Reading, sample: list[str], names: Sequence[str]) -> str:
    usual = "\t" if reading.options.format == "tsv" else ","
    tables = {d: _sample_rows(sample, d) for d in usual + _DELIMITERS}
    if names:
        for row in range(len(sample)):
            for delimiter, rows in tables.items():
                if row < len(rows) and has_names(rows[row], names):
                    return delimiter
    # With no column names to look for, commas in a TSV of one column are text.
    if usual == "\t" and not names:
        return usual
    even = [d for d, rows in tables.items() if _has_one_width(rows)]
    if not even:
        widths = {d: [len(row) > 1 for row in rows] for d, rows in tables.items()}
        best = max(widths, key=lambda d: (widths[d][:1], sum(widths[d])))
        return best if 2 * sum(widths[best]) > len(widths[best]) else usual
    if len(even) > 1:
        raise ValueError(
            f"{reading.at(reading.options.skip_lines + 1)}: cells may be separated by "
            f"{even[0]!r} or by {even[1]!r}. Name the delimiter, or add a header"
        )
    return even[0]


def _sample_rows(sample: list[str], delimiter: str) -> list[list[str]]:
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
    return [row for row in rows if not is_blank_row(row)]


def _has_one_width(rows: list[list[str]]) -> bool:
    widths = set(map(len, rows))
    return len(widths) == 1 and widths != {1}


def _spreadsheet_quoted(reading: Reading, skip: int) -> bool:
    """Say whether the quotes in a TSV are a spreadsheet's, and not the text's own.

    They are if every quote in the file is where a spreadsheet would put it, and
    something shows that one wrote it: a doubled quote, a quoted header, quotes
    around every cell, or rows that have their cells only when read that way. A file
    with signs of both is refused.
    """
    # The first line with each sign.
    signs: dict[str, int] = {}
    line, rows, width, blocks = skip + 1, 0, 0, blocks_of(reading, skip)
    for block in blocks:
        if rows and not (block[0] == '"' or '\t"' in block or '\n"' in block):
            if block.strip():
                signs.setdefault("bare cell", line)
            if '"' in block:
                signs.setdefault("loose", line + block.count("\n", 0, block.find('"')))
            line += block.count("\n")
            continue
        try:
            for cells, typed in _tabbed_rows(block, blocks):
                if typed[0].strip():
                    rows, width = rows + 1, width or typed[0].count("\t")
                    is_header = rows == 1 and reading.options.header is not False
                    for sign in _signs(cells, typed, width, is_header):
                        signs.setdefault(sign, line)
                line += len(typed)
        except QuoteError:
            return False
    if "bare cell" not in signs and rows > 1 and width:
        return True
    shown = [signs[s] for s in ("doubled", "header", "broken") if s in signs]
    if "loose" in signs:
        doubt, shown = signs["loose"], [signs["doubled"]] if "doubled" in signs else []
    else:
        doubt = 0 if "header" in signs else signs.get("whole lines", 0)
    if shown and doubt:
        raise ValueError(
            f"{reading.at(shown[0])} has quotes as a spreadsheet writes them, but "
            f"those on line {doubt} look like text. Give `quoting: true` if quotes "
            "enclose cells, or `quoting: false` if they are just text"
        )
    return bool(shown)


def _tabbed_rows(
    block: str, more: Iterator[str]
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each row's cells and its lines as typed, taking quotes to enclose cells."""
    for rows, bounds, typed in quoted_rows(block, more, Dialect("\t", True)):
        lines = (typed[start:stop] for start, stop in itertools.pairwise(bounds))
        yield from zip(rows.to_pylist(), lines, strict=True)


def _signs(cells: list[str], typed: list[str], width: int, header: bool) -> list[str]:
    """Return the signs that one row, read with quoting, gives about its file's quotes.

    Signs of a spreadsheet: ``header`` (a quoted one), ``doubled`` (a quote), ``broken``
    (the lines are no whole rows unless quotes are honoured). Signs against: ``loose``
    (a quote where no spreadsheet puts one), ``whole lines``. A ``bare cell`` has no
    quotes around it.
    """
    record = "\n".join(typed).removesuffix("\r")
    if '"' not in record:
        return ["bare cell"]
    if not _TAB_RECORD.fullmatch(record):
        return ["bare cell", "loose"]
    is_even = all(part.count("\t") == width for part in typed)
    signs = {
        "bare cell": re.sub(_QUOTED, "", record).strip("\t"),
        "header": header,
        "doubled": any('"' in cell for cell in cells),
        "broken": not is_even,
        # Each line would be a row of its own, so reading the quotes may swallow rows.
        "whole lines": is_even and len(typed) > 1 and width,
    }
    return [sign for sign, is_there in signs.items() if is_there]
