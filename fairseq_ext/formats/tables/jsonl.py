"""JSON: one object a line, or one array of objects.

Arrow parses each block of lines in which it can. Python's ``json`` takes the other
blocks, for it can name the line of a fault and go on after it.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fairseq_ext.formats.lines import (
    MAX_LINE_CHARACTERS,
    read_blocks,
    read_decoded,
    without_lines,
)
from fairseq_ext.formats.tables.columns import BATCH_ROWS, TEXT, Batch, Reading
from fairseq_ext.formats.tables.objects import Columns, Row, batches_of, value_at

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ARRAY = re.compile(r"\s*\[\s*([{\]]|\Z)")
_MARK = re.compile(r"[^ \t\r\n\ufeff]")
_TYPES = {str: TEXT, int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def read_jsonl(reading: Reading) -> Iterator[Batch]:
    """Yield the values under the wanted keys: by default, those of the first row."""
    path, options = reading.path, reading.options
    _, head = next(read_decoded(path, options.encoding, None), (1, ""))
    if _ARRAY.match(head) and not options.skip_lines:
        return batches_of(reading, _array(reading))
    return _lines(reading)


def _lines(reading: Reading) -> Iterator[Batch]:
    options, line = reading.options, reading.options.skip_lines + 1
    blocks = read_blocks(
        reading.path, encoding=options.encoding, progress=reading.progress
    )
    columns = schema = None
    for block in without_lines(blocks, options.skip_lines):
        count, rows = block.count("\n"), _objects(block, line, reading)
        top = [] if columns else list(itertools.islice(rows, 1))
        if top:
            columns = Columns(reading, top[0])
            schema = _schema(columns, top[0][1], reading)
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


def _schema(columns: Columns, top: dict[str, Any], reading: Reading) -> Any:
    """Return the first row's types, if Arrow would read each as Python does."""
    tree: dict[str, Any] = {}
    for column, path in columns.paths.items():
        kind = type(value_at(columns.names[column], top))
        # As text, a float must keep its point and an integer beside it must get none.
        if kind not in _TYPES or (kind is float and column in reading.as_text):
            return None
        *outer, last = path or ()
        branch = tree
        for key in outer:
            branch = branch.setdefault(key, {})
        branch[last] = _TYPES[kind]
    return pa.schema(_fields(tree))


def _fields(tree: dict[str, Any]) -> list[tuple[str, pa.DataType]]:
    return [
        (name, pa.struct(_fields(kind)) if isinstance(kind, dict) else kind)
        for name, kind in tree.items()
    ]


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
    for column, path in columns.paths.items():
        top, *inner = path or ()
        cells = table[top].combine_chunks()
        cells = pc.struct_field(cells, inner) if inner else cells
        if cells.null_count or len(cells) != len(lines):
            return None
        if cells.type in (pa.int64(), pa.float64()):
            untyped.add(column)
        found[column] = cells.cast(TEXT) if column in reading.as_text else cells
    return Batch(found, lines, untyped)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key appears twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _decode(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Return the row that begins at ``start``, and where it ends."""
    row, end = _DECODER.raw_decode(text, start)
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    if _SURROGATE.search(text, start, end):
        json.dumps(row, ensure_ascii=False).encode()
    return row, end


def _objects(block: str, first: int, reading: Reading) -> Iterator[Row]:
    for number, line in enumerate(block[:-1].split("\n"), first):
        if not (text := line.strip()):
            continue
        try:
            row, end = _decode(text, 0)
            if end < len(text):
                raise ValueError(f"more follows it at column {end + 1}")
        except (ValueError, RecursionError) as error:
            cause = re.sub(r": line 1 (column \d+).*", r" at \1", str(error))
            reading.reject(
                f"{reading.at(number)}: not a row of JSON Lines ({cause}). Write one "
                'whole object a line, such as {"text": "a", "label": 1}'
            )
        else:
            yield number, row


def _array(reading: Reading) -> Iterator[list[Row]]:
    """Yield the items of an array, which may be one line of any length.

    Streaming parsers such as ijson refuse the NaN that ``json.dump`` writes, and know
    no lines, so this finds the items and ``json`` decodes each.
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
                    row, end = _decode(text, at)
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
