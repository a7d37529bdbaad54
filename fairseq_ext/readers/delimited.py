"""CSV and TSV."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.readers.columns import (
    BATCH_ROWS,
    ColumnName,
    RawTable,
    TableOptions,
    find_column,
    joined,
)
from fairseq_ext.readers.dialects import (
    SAMPLE_LINES,
    Record,
    find_dialect,
    has_names,
    is_blank,
    read_records,
)

logger = logging.getLogger(__name__)

_TITLE_FIX = "If a title is above the header, remove it or give skip_lines"


def read_delimited(
    path: Path, wanted: Sequence[ColumnName] | None, options: TableOptions
) -> RawTable:
    """Return columns as text. A cell that is empty or all spaces is null."""
    names = [column for column in wanted or () if isinstance(column, str)]
    if names and not options.header:
        raise ValueError(
            f"{path} is read without a header, so no column is named {names[0]!r}. "
            "Give its position, from 0"
        )
    dialect = find_dialect(path, options, names)
    records = read_records(path, dialect, options.encoding)
    records = _from_first_row(path, records, names, options.header)
    top = next(records)
    where = f"{path}, line {top[0]}"
    if options.header:
        header = [cell.strip() for cell in top[1]]
    else:
        header = [str(at) for at in range(len(top[1]))]
        records = itertools.chain([top], records)
    # Spreadsheets leave unnamed, empty columns on the right.
    known = max(at for at, cell in enumerate(top[1]) if cell.strip()) + 1
    if wanted is None:
        wanted = header = [name or str(at) for at, name in enumerate(header[:known])]
    elif not options.header:
        known = len(header)
    positions = {column: find_column(column, header, where) for column in wanted}
    chunks: dict[ColumnName, list[pa.Array]] = {column: [] for column in positions}
    lines = [np.empty(0, np.int64)]
    known = max(known, max(positions.values()) + 1)
    rows = _data_rows(path, records, top, options.header, known)
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        lines.append(np.array([line for line, _ in batch]))
        for column, at in positions.items():
            cells = pa.array([row[at] for _, row in batch], pa.large_string())
            blank = pc.equal(pc.binary_length(pc.utf8_trim_whitespace(cells)), 0)
            chunks[column].append(pc.if_else(blank, None, cells))
    columns = {column: joined(parts) for column, parts in chunks.items()}
    return RawTable(
        columns,
        np.concatenate(lines),
        untyped=set(columns),
        delimiter=dialect.delimiter,
    )


def _from_first_row(
    path: Path, records: Iterator[Record], names: Sequence[str], header: bool
) -> Iterator[Record]:
    """Skip what is above the table."""
    records = itertools.dropwhile(lambda record: is_blank(record[1]), records)
    head = list(itertools.islice(records, SAMPLE_LINES))
    if not head:
        raise ValueError(f"{path} is empty. Check that it was saved or copied whole")
    start = 0
    if names:
        found = (at for at, (_, cells) in enumerate(head) if has_names(cells, names))
        start = next(found, 0)
    elif header:
        start = _after_title(path, head)
    if start:
        logger.info("%s: the header is on line %d", path, head[start][0])
    return itertools.chain(head[start:], records)


def _after_title(path: Path, head: list[Record]) -> int:
    """Return where the header is, when no column's name gives it away."""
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


def _data_rows(
    path: Path, records: Iterator[Record], top: Record, header: bool, known: int
) -> Iterator[Record]:
    """Yield the rows that hold anything, with values in ``known`` columns at most."""
    width = len(top[1])
    first_width, gap = 0, 0
    for line, cells in records:
        if is_blank(cells):
            gap = gap or line
            continue
        if gap and width == 1:
            raise ValueError(
                f"{path}, line {gap}: in a table of one column, a blank line may be a "
                "missing value. Fill it in or remove it"
            )
        if header and cells == top[1] and width > 1:
            raise ValueError(f"{path}, line {line}: the header again. Remove this line")
        first_width = first_width or len(cells)
        # Some programs end every row, or just the header, with a delimiter.
        if len(cells) not in (width, first_width) or len(cells) < known:
            raise _ragged(path, line, len(cells), top)
        # A value under no name is what an unquoted delimiter pushes out.
        if len(cells) > known and not is_blank(cells[known:]):
            raise _ragged(path, line, len(cells), (top[0], top[1][:known]))
        yield line, cells


def _ragged(path: Path, line: int, cells: int, top: Record) -> ValueError:
    return ValueError(
        f"{path}, line {line}: this row has {cells} cells, but line {top[0]} has "
        f"{len(top[1])}. Look for a missing cell, or a delimiter or line break inside "
        f"one. {_TITLE_FIX}"
    )
