"""JSON Lines."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fairseq_ext.readers.columns import (
    BATCH_ROWS,
    ColumnName,
    RawTable,
    TableOptions,
    find_column,
    folded,
    joined,
)
from fairseq_ext.readers.lines import read_lines

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_jsonl(
    path: Path,
    wanted: Sequence[ColumnName] | None,
    options: TableOptions,
    as_text: set[ColumnName],
) -> RawTable:
    """Return the values under the wanted keys: by default, those of the first row.

    A column in ``as_text``, or one whose values have no type in common, is text.
    """
    rows = _objects(path, options)
    top = next(rows, None)
    if top is None:
        raise ValueError(f"{path} is empty. Check that it was saved or copied whole")
    names, where = list(top[1]), f"{path}, line {top[0]}"
    # A name that the first row lacks may be an optional one.
    keys = {
        column: column
        if isinstance(column, str)
        else names[find_column(column, names, where)]
        for column in wanted or names
    }
    chunks: dict[ColumnName, list[pa.Array]] = {column: [] for column in keys}
    lines, untyped = [], set()
    rows = itertools.chain([top], rows)
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        lines.append(np.array([line for line, _ in batch]))
        for column, key in keys.items():
            values = [row[key] if key in row else _near(row, key) for _, row in batch]
            if not {int, float}.isdisjoint(map(type, values)):
                untyped.add(column)
            chunks[column].append(
                _text(values) if column in as_text else _typed(values)
            )
    columns = {column: _joined(parts) for column, parts in chunks.items()}
    for column, cells in columns.items():
        if cells.null_count == len(cells):
            find_column(column, names, where)
    return RawTable(columns, np.concatenate(lines), untyped=untyped)


def _objects(path: Path, options: TableOptions) -> Iterator[tuple[int, dict[str, Any]]]:
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats).decode
    for number, line in enumerate(read_lines(path, encoding=options.encoding), 1):
        if number <= options.skip_lines or not line.strip():
            continue
        try:
            row = decode(line)
            if not isinstance(row, dict):
                raise ValueError("it is not an object")
            if _SURROGATE.search(line):
                json.dumps(row, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            cause = re.sub(r": line 1 (column \d+).*", r" at \1", str(error))
            raise ValueError(
                f"{path}, line {number}: not a row of JSON Lines ({cause}). Write one "
                'whole object a line, such as {"text": "a", "label": 1}'
            ) from None
        yield number, row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key appears twice")
    return row


def _near(row: dict[str, Any], key: str) -> Any:
    values = [value for name, value in row.items() if folded(name) == folded(key)]
    return values[0] if len(values) == 1 else None


def _text(values: list[Any]) -> pa.Array:
    texts = [
        v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for v in values
    ]
    return pa.array(texts, pa.large_string())


def _typed(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and kinds != {int, float}:
        return _text(values)
    try:
        return joined([pa.array(values)])
    except (pa.ArrowException, OverflowError):
        return _text(values)


def _joined(chunks: list[pa.Array]) -> pa.Array:
    try:
        return joined(chunks)
    except pa.ArrowException:
        return joined([_text(chunk.to_pylist()) for chunk in chunks])
