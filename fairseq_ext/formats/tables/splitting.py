"""Splitting the lines of CSV and TSV into cells.

Arrow splits each block that has no quotes to honour. Python's ``csv`` splits the
others: unlike Arrow's CSV reader, it tells where a row starts, and it refuses a quote
that is never closed.
"""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.formats.lines import (
    MAX_LINE_CHARACTERS,
    lines_array,
    read_blocks,
    without_cr,
    without_lines,
)
from fairseq_ext.formats.streams import Progress
from fairseq_ext.formats.tables.cell_types import TEXT
from fairseq_ext.formats.tables.reading import Reading


class Dialect(NamedTuple):
    """How a file is split into cells."""

    delimiter: str
    quoting: bool
    #: Whether a space follows each delimiter.
    spaced: bool = False
    skip_lines: int = 0


class Cells(NamedTuple):
    """Rows as lists of cells, blank rows too, and the line where each starts."""

    rows: pa.Array
    lines: np.ndarray
    #: The lines that hold just ``""``, which is a cell and not a blank line.
    empty_cells: Sequence[int] = ()


class Quoted(NamedTuple):
    """Rows as lists of cells. Row ``i`` is ``typed[bounds[i] : bounds[i + 1]]``."""

    rows: pa.Array
    bounds: np.ndarray
    typed: list[str]


class QuoteError(Exception):
    """A row cannot be split. It starts so many lines after the rows given so far."""

    def __init__(self, lines_before: int) -> None:
        super().__init__(lines_before)
        self.lines_before = lines_before


def blocks_of(
    reading: Reading, skip: int, progress: Progress | None = None
) -> Iterator[str]:
    path, encoding = reading.path, reading.options.encoding
    blocks = read_blocks(path, encoding=encoding, progress=progress, keep_cr=True)
    return without_lines(blocks, skip)


def read_cells(
    reading: Reading, dialect: Dialect, progress: Progress | None = None
) -> Iterator[Cells]:
    blocks = blocks_of(reading, dialect.skip_lines, progress)
    line = dialect.skip_lines + 1
    for block in blocks:
        plain = without_cr(block)
        if not (dialect.quoting and (dialect.spaced or '"' in plain or "\r" in plain)):
            rows = pc.split_pattern(lines_array(plain), dialect.delimiter)
            yield Cells(rows, np.arange(line, line + len(rows)))
            line += len(rows)
            continue
        try:
            for rows, bounds, typed in quoted_rows(block, blocks, dialect):
                starts, widths = bounds[:-1], np.asarray(rows.value_lengths())
                single = starts[widths == 1].tolist()
                empty = [line + at for at in single if typed[at].strip() == '""']
                yield Cells(rows, line + starts, empty)
                line += len(typed)
        except QuoteError as error:
            is_cr = "new-line" in str(error.__cause__)
            raise ValueError(
                f"{reading.at(line + error.lines_before)}: this row has a stray "
                f"{'CR' if is_cr else 'or unclosed quote'}. Put the cell in quotes and "
                "double the quotes inside it, or give `quoting: false` if quotes are "
                "just text"
            ) from None


def quoted_rows(block: str, more: Iterator[str], dialect: Dialect) -> Iterator[Quoted]:
    """Yield the rows, about a block of them at a time, until a row ends a block.

    A quoted cell that runs over the end of ``block`` takes another from ``more``.
    """
    typed: list[str] = []

    def lines_of(text: str) -> list[str]:
        lines = text[:-1].split("\n")
        typed.extend(lines)
        return [line + "\n" for line in lines]

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(
        chain(lines_of(block), chain.from_iterable(map(lines_of, more))),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    while typed:
        cells: list[str] = []
        cell_bounds, line_bounds = [0], [reader.line_num]
        block_end = reader.line_num + len(typed)
        try:
            for row in reader:
                cells += row
                cell_bounds.append(len(cells))
                line_bounds.append(reader.line_num)
                if reader.line_num >= block_end:
                    break
        except csv.Error as error:
            raise QuoteError(line_bounds[-1] - line_bounds[0]) from error
        bounds = np.array(line_bounds) - line_bounds[0]
        rows = pa.ListArray.from_arrays(cell_bounds, pa.array(cells, TEXT))
        yield Quoted(rows, bounds, typed[: bounds[-1]])
        del typed[: bounds[-1]]
