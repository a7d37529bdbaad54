"""Tables, read once into an Arrow file in the cache.

An entry holds ``table.arrow`` (one column for each field), ``lines`` (int64: where
each row starts in its file) and ``files.json`` (rows, unit and delimiter by file).
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fairseq_ext.core.files import map_file
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.readers.columns import ColumnName, RawTable, TableOptions, joined
from fairseq_ext.readers.conversion import Converter, as_text, is_number
from fairseq_ext.readers.delimited import read_delimited
from fairseq_ext.readers.entries import cached_entry, unchanged_check
from fairseq_ext.readers.features import Feature, ImageFeature
from fairseq_ext.readers.fingerprint import digest, file_digest
from fairseq_ext.readers.jsonl import read_jsonl
from fairseq_ext.readers.numbers import CellError, check_decimal
from fairseq_ext.readers.origin import Origin
from fairseq_ext.readers.parquet import read_parquet
from fairseq_ext.readers.streams import plain_suffix

# Raise this whenever the same input would give other cells.
TABLES_VERSION = 1
_FORMATS = {
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "parquet": (".parquet", ".pq"),
}

Features = Mapping[str, Feature | ImageFeature]


class Table:
    """Typed columns, mapped from the cache. It pickles as a path."""

    def __init__(
        self, files: Sequence[Path], features: Features | None, options: TableOptions
    ) -> None:
        _check(options)
        check_unchanged = unchanged_check(files)
        formats = [_format_of(file, options) for file in files]

        def build(folder: Path) -> None:
            _write(folder, files, formats, features, options)
            check_unchanged()

        contents = [file_digest(file) for file in files]
        key = digest(TABLES_VERSION, contents, formats, repr(features), repr(options))
        self.folder, self._decimal = cached_entry("tables", key, build), options.decimal
        counts, units, self._delimiters = json.loads(
            (self.folder / "files.json").read_text()
        )
        self.origin = Origin(files, counts, lines=self.folder / "lines", units=units)
        self._map()

    def _map(self) -> None:
        data = pa.py_buffer(map_file(self.folder / "table.arrow"))
        batch = pa.ipc.open_file(data).get_batch(0)
        self.columns = dict(zip(batch.schema.names, batch.columns, strict=True))

    def __len__(self) -> int:
        return sum(self.origin.counts)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "columns"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._map()

    def numbers(self, field: str) -> np.ndarray | None:
        """Return a field as numbers, or None. Each file has its own decimal mark."""
        parts, starts = [], offsets_of(self.origin.counts).tolist()
        for number, delimiter in enumerate(self._delimiters):
            cells = self.columns[field][starts[number] : starts[number + 1]]
            if not len(cells):
                continue
            try:
                values = Converter(self._decimal, delimiter).numbers(cells)
            except CellError as error:
                where = self.origin(starts[number] + error.row)
                raise ValueError(f"{where}, field {field!r}: {error}") from None
            if values is None:
                return None
            parts.append(values)
        return np.concatenate([np.empty(0, np.int64), *parts])


def _check(options: TableOptions) -> None:
    check_decimal(options.decimal)
    delimiter, skip = options.delimiter, options.skip_lines
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, such as ';': {delimiter!r}")
    if options.format not in (None, *_FORMATS):
        raise ValueError(f"format must be in {list(_FORMATS)}, not {options.format!r}")
    if not isinstance(skip, int) or skip < 0:
        raise ValueError(f"skip_lines must be a number of lines, not {skip!r}")


def _format_of(file: Path, options: TableOptions) -> str:
    by_name = [name for name, ends in _FORMATS.items() if plain_suffix(file) in ends]
    if options.format or by_name or options.delimiter:
        return options.format or next(iter(by_name), "csv")
    raise ValueError(
        f"the name of {file} does not tell its format. End it in .csv, .tsv, .jsonl or "
        ".parquet, or give the format"
    )


def _read(file: Path, features: Features | None, options: TableOptions) -> RawTable:
    used = list(features.values()) if features else []
    wanted = list(dict.fromkeys(feature.column for feature in used)) or None
    if options.format == "parquet":
        return read_parquet(file, wanted)
    if options.format == "jsonl":
        typed = {f.column for f in used if f != Feature(f.column, str)}
        return read_jsonl(file, wanted, options, set(wanted or ()) - typed)
    return read_delimited(file, wanted, options)


def _write(
    folder: Path,
    files: Sequence[Path],
    formats: Sequence[str],
    features: Features | None,
    options: TableOptions,
) -> None:
    tables: list[RawTable] = []
    for file, name in zip(files, formats, strict=True):
        tables.append(_read(file, features, dataclasses.replace(options, format=name)))
        features = features or {str(c): Feature(c) for c in tables[0].columns}
    if not features:
        raise ValueError(f"{files[0]} has no columns. Check that it is the right file")
    columns = {
        field: _column(feature, files, tables, options.decimal)
        for field, feature in features.items()
    }
    batch = pa.record_batch(columns)
    with open(folder / "table.arrow", "wb") as stream:
        writer = pa.ipc.new_file(stream, batch.schema)
        writer.write_batch(batch)
        writer.close()
    lines = np.concatenate([table.lines for table in tables]).astype("<i8")
    (folder / "lines").write_bytes(lines.data)
    by_file = [(len(table.lines), table.unit, table.delimiter) for table in tables]
    (folder / "files.json").write_text(json.dumps(list(zip(*by_file, strict=True))))


def _column(
    feature: Feature | ImageFeature,
    files: Sequence[Path],
    tables: Sequence[RawTable],
    decimal: str | None,
) -> pa.Array:
    parts = []
    for file, table in zip(files, tables, strict=True):
        untyped = feature.column in table.untyped
        converter = Converter(decimal, table.delimiter, untyped=untyped)
        with _located(file, table, feature.column):
            parts.append(converter.convert(table.columns[feature.column], feature))
    parts = [part for part in parts if len(part)] or parts[:1]
    try:
        return joined(parts)
    except pa.ArrowException:
        kinds = {part.type for part in parts}
    # Class names in one file may all look like numbers.
    if all(is_number(kind) or kind == pa.large_string() for kind in kinds):
        raw = [as_text(table.columns[feature.column]) for table in tables]
        if not any(cells.null_count for cells in raw):
            return joined(raw)
    raise ValueError(
        f"column {feature.column!r} has several types ({sorted(map(str, kinds))}) in "
        f"{files[0]} and the files after it. Give it a dtype and a shape"
    )


@contextlib.contextmanager
def _located(file: Path, table: RawTable, column: ColumnName) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        where = f"{file}, {table.unit} {table.lines[error.row]}"
        raise ValueError(f"{where}, column {column!r}: {error}") from None
