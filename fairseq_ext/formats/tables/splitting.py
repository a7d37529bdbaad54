"""Splitting the lines of CSV and TSV into cells.

Arrow splits each block that has no quotes to honour. Python's ``csv`` splits the
others: unlike Arrow's CSV reader, it tells where a row starts, and it refuses a quote
that is never closed.
"""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Iterator, Sequence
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
from fairseq_ext.formats.streams import BLOCK_BYTES, Progress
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
        lines: list[int] = []
        empty: list[int] = []
        rows, size = [], 0
        try:
            for cells, typed in quoted_rows(block, blocks, dialect):
                if size > BLOCK_BYTES:
                    yield Cells(_cell_lists(rows), np.array(lines), empty)
                    rows, lines, empty, size = [], [], [], 0
                if len(cells) == 1 and typed[0].strip() == '""':
                    empty.append(line)
                rows.append(cells)
                lines.append(line)
                line, size = line + len(typed), size + sum(map(len, typed)) + 8
        except csv.Error as error:
            is_cr = "new-line" in str(error)
            raise ValueError(
                f"{reading.at(line)}: this row has a stray "
                f"{'CR' if is_cr else 'or unclosed quote'}. Put the cell in quotes and "
                "double the quotes inside it, or give `quoting: false` if quotes are "
                "just text"
            ) from None
        yield Cells(_cell_lists(rows), np.array(lines), empty)


def _cell_lists(rows: list[list[str]]) -> pa.Array:
    return pa.array(rows, pa.list_(TEXT))


def quoted_rows(
    block: str, more: Iterator[str], dialect: Dialect
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each row's cells and its lines as typed, until a row ends a block.

    A quoted cell that runs over the end of ``block`` takes another from ``more``.
    """
    pending, typed = deque(block[:-1].split("\n")), []

    def lines() -> Iterator[str]:
        while True:
            if not pending:
                if (following := next(more, None)) is None:
                    return
                pending.extend(following[:-1].split("\n"))
            typed.append(pending.popleft())
            yield typed[-1] + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    for cells in csv.reader(
        lines(),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.spaced,
        strict=True,
    ):
        yield cells, typed
        typed = []
        if not pending:
            return
