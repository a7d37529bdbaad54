"""JSON: one object a line, or one array of objects.

Arrow parses each block of lines whose values have the types of the first row. Python's
``json`` parses the other blocks, since it can name the line of a fault and go on.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.json

from fairseq_ext.formats.lines import (
    MAX_LINE_CHARACTERS,
    read_blocks,
    read_decoded,
    without_lines,
)
from fairseq_ext.formats.tables.cell_types import TEXT
from fairseq_ext.formats.tables.column_names import cells_at, locate
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.tables.objects import Columns, Row, SpelledFloat, batches_of
from fairseq_ext.formats.tables.reading import BATCH_ROWS, Batch, Batches, Reading

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ARRAY = re.compile(r"\s*\[\s*([{\]]|\Z)")
_MARK = re.compile(r"[^ \t\r\n\ufeff]")
# A line that opens an object or a list and leaves it open, then the line after it.
_OPEN_LINE = re.compile(r"\s*\{(?:.*([{\[,]))?[ \t\r]*\n\s*(.*)")
_TOP_LEVEL = (
    "The rows must be the file's top level: one array of objects, or one whole object "
    "a line. Save them that way, for example with `jq -c '.data[]'`"
)
_TYPES = {str: TEXT, int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_TYPES[SpelledFloat] = pa.float64()

#: The types of some values, by key. The key 0 stands for all the items of a list.
_TypeTree = dict[str | int, "_TypeTree | pa.DataType"]


def read_jsonl(reading: Reading) -> Batches:
    """Yield the values under the wanted keys: by default, those of the first row."""
    path, options = reading.path, reading.options
    _, head = next(read_decoded(path, options.encoding, None), (1, ""))
    if options.skip_lines:
        return _lines(reading)
    if _ARRAY.match(head):
        return batches_of(reading, _array(reading), partial(_refuse_wrapped, reading))
    if _spans_lines(head):
        raise ValueError(
            f"{reading.at(1)}: an object runs over several lines. {_TOP_LEVEL}"
        )
    return _lines(reading)


def _spans_lines(head: str) -> bool:
    """Tell an indented object from JSON Lines whose first row was cut short."""
    found = _OPEN_LINE.match(head)
    if not found:
        return False
    next_line = found[2].strip()
    is_row = next_line.startswith("{") and next_line.endswith("}")
    return bool(next_line) and (found[1] == "[" or not is_row)


def _refuse_wrapped(reading: Reading, column: ColumnName, top: Row) -> None:
    """Raise if a column that the rows lack is in the items of one of their lists."""
    for key, value in top[1].items():
        if isinstance(value, list) and value and locate(str(column), value[0]):
            raise ValueError(
                f"{reading.at(top[0])}: there is no column {column!r}, but the items "
                f"of the list {key!r:.40} have it. To read one item of each row, name "
                f"it as in {f'{key}.0.{column}'!r:.80}. Or is each item a row? "
                f"{_TOP_LEVEL}"
            )


def _lines(reading: Reading) -> Batches:
    options, line = reading.options, reading.options.skip_lines + 1
    blocks = read_blocks(
        reading.path, encoding=options.encoding, progress=reading.progress
    )
    columns = schema = None
    for block in without_lines(blocks, options.skip_lines):
        count, rows = block.count("\n"), _objects(block, line, reading)
        top = [] if columns else list(itertools.islice(rows, 1))
        if top:
            columns = Columns(reading, top[0], partial(_refuse_wrapped, reading))
            schema = _schema(columns, reading)
        if columns:
            lines = np.arange(line, line + count)
            if batch := schema and _by_arrow(block, lines, schema, columns, reading):
                yield batch
            else:
                rows = itertools.chain(top, rows)
                while part := list(itertools.islice(rows, BATCH_ROWS)):
                    yield columns.batch(part)
        line += count
    if columns is None:
        raise ValueError(reading.first_fault or reading.empty())
    columns.finish()


def _schema(columns: Columns, reading: Reading) -> pa.Schema | None:
    """Return the first row's types, if Arrow would read each as Python does."""
    tree: _TypeTree = {}
    for column, found in columns.in_first_row.items():
        kind = _TYPES.get(type(found[1])) if found else None
        # As text, a float must keep its spelling, which Arrow does not give.
        if (
            not found
            or not kind
            or (kind == pa.float64() and column in reading.as_text)
        ):
            return None
        *outer, last = (step if isinstance(step, str) else 0 for step in found[0])
        branch = tree
        for key in outer:
            inner = branch.setdefault(key, {})
            if not isinstance(inner, dict):
                return None
            branch = inner
        if branch.setdefault(last, kind) != kind:  # The items of a list differ.
            return None
    return pa.schema(list(_arrow_type(tree)))


def _arrow_type(tree: _TypeTree | pa.DataType) -> pa.DataType:
    if not isinstance(tree, dict):
        return tree
    if 0 in tree:
        return pa.list_(_arrow_type(tree[0]))
    return pa.struct([(name, _arrow_type(inner)) for name, inner in tree.items()])


def _by_arrow(
    block: str, lines: np.ndarray, schema: pa.Schema, columns: Columns, reading: Reading
) -> Batch | None:
    """Return the block's rows if each line is one object with all the columns."""
    data = block.encode()
    if data.startswith(b"{") + data.count(b"}\n{") != len(lines):
        return None
    try:
        table = pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pa.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except pa.ArrowInvalid:
        return None
    found, untyped = {}, set()
    for column, first in columns.in_first_row.items():
        path = first[0] if first else ()
        cells = cells_at(table[path[0]].combine_chunks(), path[1:])
        if cells.null_count or len(cells) != len(lines):
            return None
        if cells.type in (pa.int64(), pa.float64()):
            untyped.add(column)
        found[column] = cells.cast(TEXT) if column in reading.as_text else cells
    return Batch(found, lines, untyped)


def _with_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key appears twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_with_unique_keys)
_SPELLING_DECODER = json.JSONDecoder(
    object_pairs_hook=_with_unique_keys, parse_float=SpelledFloat
)


def _decode(text: str, start: int, reading: Reading) -> tuple[dict[str, object], int]:
    """Return the row that begins at ``start``, and where it ends."""
    decoder = _SPELLING_DECODER if reading.as_text else _DECODER
    row, end = decoder.raw_decode(text, start)
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    if _SURROGATE.search(text, start, end):
        json.dumps(row, ensure_ascii=False).encode()  # Raises for half of a pair.
    return row, end


def _objects(block: str, first: int, reading: Reading) -> Iterator[Row]:
    for number, line in enumerate(block[:-1].split("\n"), first):
        if not (text := line.strip()):
            continue
        try:
            row, end = _decode(text, 0, reading)
            if end < len(text):
                raise ValueError(f"more follows it at column {end + 1}")
        except (ValueError, RecursionError) as error:
            cause = re.sub(r": line 1 (column \d+).*", r" at \1", str(error))
            reading.leave_out(
                f"{reading.at(number)}: not a row of JSON Lines ({cause}). Write one "
                'whole object a line, such as {"text": "a", "label": 1}',
                [number],
            )
        else:
            yield number, row


def _array(reading: Reading) -> Iterator[list[Row]]:
    """Yield the items of an array, which may be one line of any length.

    Streaming parsers such as ijson refuse the NaN that ``json.dump`` writes, and give
    no line numbers. So this function finds the items, and ``json`` decodes each.
    """

    def broken(cause: object) -> ValueError:
        return ValueError(
            f"{reading.at(line)}: not a JSON array of objects ({cause}). Write one "
            'such as [{"text": "a"}, {"text": "b"}], or one whole object a line'
        )

    # The marks that may come next; "{" stands for an item.
    text, line, expected, fault = "", 1, "[", None
    encoding = reading.options.encoding
    for _, piece in read_decoded(reading.path, encoding, reading.progress):
        text, at, rows = text + piece, 0, []
        while found := _MARK.search(text, at):
            line += text.count("\n", at, found.start())
            (at, end), mark = found.span(), found[0]
            if mark not in expected:
                raise broken(f"{mark!r} is out of place")
            if mark == "{":
                try:
                    row, end = _decode(text, at, reading)
                except json.JSONDecodeError as error:
                    fault = error.msg  # The next piece may complete it.
                    break
                except (ValueError, RecursionError) as error:
                    raise broken(error) from None
                rows.append((line, row))
            line, at, fault = line + text.count("\n", at, end), end, None
            # Arrays may follow each other, as `cat` leaves them.
            expected = {"[": "{]", "{": ",]", ",": "{", "]": "["}[mark]
        text = text[at:]
        yield rows
        if len(text) > MAX_LINE_CHARACTERS:
            raise broken(f"{fault}, or an item is beyond the limit for a line")
    if expected != "[":
        raise broken(fault or "the file ends before the closing ]")
