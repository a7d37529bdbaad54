"""Reading one table into a cache entry, a batch at a time.

An entry holds ``table.arrow`` (one column for each field), ``lines`` (int64: where
each row starts in its file), ``positions`` (int64: its position among the file's rows,
dropped ones included) and ``notes.json`` (see ``Notes``).

Some things are known only at the end of a column: its type, and its decimal mark.
They are guessed from the first batch. In the rare case that a later batch disagrees,
the file is read again. So memory never holds more than a few batches.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.cache.entries import progress_bar
from fairseq_ext.formats.numbers import CellError, Notation
from fairseq_ext.formats.streams import Progress
from fairseq_ext.formats.tables.arrow import read_arrow
from fairseq_ext.formats.tables.cell_types import NestedValueError
from fairseq_ext.formats.tables.composed import ComposedFeature, parts_of, with_composed
from fairseq_ext.formats.tables.conditions import Condition, Ranks
from fairseq_ext.formats.tables.conversion import MISSING, Converter
from fairseq_ext.formats.tables.delimited import read_delimited
from fairseq_ext.formats.tables.features import ColumnName, Feature, Features
from fairseq_ext.formats.tables.jsonl import read_jsonl
from fairseq_ext.formats.tables.options import RowRules, TableOptions
from fairseq_ext.formats.tables.parquet import read_parquet
from fairseq_ext.formats.tables.parts import Notes
from fairseq_ext.formats.tables.reading import Batch, Batches, Reading
from fairseq_ext.formats.tables.tmx import read_tmx

_READERS: dict[str | None, Callable[[Reading], Batches]] = {
    "parquet": read_parquet,
    "arrow": read_arrow,
    "jsonl": read_jsonl,
    "tmx": read_tmx,
}
_CHUNK_BYTES = 1 << 22


class _ProvisionalError(ValueError):
    """A bad number, which may be fine if the column proves to have another notation."""


class TableReader:
    """Reads one file into typed columns.

    Args:
        kinds: Types to widen fields to.
        ranks: Those of the file's rows, in each column that has ``top`` or ``bottom``.
    """

    def __init__(
        self,
        file: Path,
        features: Features | None,
        options: TableOptions,
        rules: RowRules,
        kinds: Mapping[str, pa.DataType],
        ranks: Mapping[ColumnName, Ranks],
    ) -> None:
        self.file, self._features, self._kinds = file, features, kinds
        self.options, self.rules, self._ranks = options, rules, ranks
        self._converters: dict[str, Converter] = {}
        self._conditions: dict[ColumnName, Condition] = {}
        self._rows = self._unmatched = 0

    def _read(self, folder: Path) -> Reading:
        """Write the file's rows into ``folder``, in as many passes as that takes."""
        while True:
            with progress_bar("reading", self.file, self.file.stat().st_size) as bar:
                reading = self._reading(bar.update)
                with _ArrowOutput(folder) as output:
                    fault = self._read_once(output, reading)
            held = [converter.settle() for converter in self._converters.values()]
            held += [test.notation.settle() for test in self._conditions.values()]
            if all(held):
                break
        if fault:
            raise ValueError(fault)
        return reading

    def write(self, folder: Path) -> None:
        """Fill a cache entry."""
        reading = self._read(folder)
        notes = Notes(
            rows=self._rows,
            unit=reading.unit,
            delimiter=reading.delimiter,
            where=self._unmatched,
            bad_rows=reading.bad_rows,
            # The path is left out, since the entry serves any copy of the file.
            first_fault=(reading.first_fault or "").removeprefix(str(self.file)),
            names=list(reading.names),
            empty_last_lines=reading.empty_last_lines,
        )
        (folder / "notes.json").write_text(json.dumps(notes._asdict()))

    def _reading(self, progress: Progress) -> Reading:
        features = list((self._features or {}).values())
        used = [part for feature in features for part in parts_of(feature)]
        wanted = list(dict.fromkeys(feature.column for feature in used))
        typed = {f.column for f in used if f != Feature(f.column, str)}
        needed = {f.column for f in features if getattr(f, "default", None) is None}
        return Reading(
            self.file,
            self.options,
            wanted or None,
            tested=list(self.rules.where),
            as_text=set(wanted) - typed,
            optional=set(wanted) - needed,
            fields={f.column: name for name, f in (self._features or {}).items()},
            skips_bad_rows=self.rules.bad_rows == "skip",
            progress=progress,
        )

    def _read_once(self, output: _ArrowOutput, reading: Reading) -> str | None:
        """Make one pass over the file, and return its first provisional fault."""
        self._unmatched, self._rows, fault = 0, 0, None
        read = _READERS.get(self.options.format, read_delimited)
        rows_before = 0
        with contextlib.closing(read(reading)) as batches:
            for batch in batches:
                left_out, reading.left_out = np.sort(reading.left_out), []
                positions = rows_before + np.arange(len(batch.lines))
                positions += left_out.searchsorted(batch.lines)
                rows_before += len(positions) + len(left_out)
                if not self._converters:
                    self._begin(reading)
                try:
                    columns, rows = self._converted(batch, positions, reading)
                except _ProvisionalError as error:
                    fault = fault or str(error)
                    continue
                if not any(c.has_changed for c in self._converters.values()):
                    output.add(pa.table(columns), batch.lines[rows], positions[rows])
                    self._rows += len(rows)
        return fault

    def _begin(self, reading: Reading) -> None:
        features = self._features or {str(c): Feature(c) for c in reading.wanted or ()}
        if not features:
            raise ValueError(
                f"{self.file} has no columns. Check that it is the right file"
            )
        decimal, delimiter = self.options.decimal, reading.delimiter
        for name, feature in features.items():
            self._converters[name] = Converter(
                feature,
                Notation(decimal, delimiter),
                has_blanks=delimiter is not None,
                required=name in self.rules.required,
                least=self._kinds.get(name),
            )
        for column, test in self.rules.where.items():
            self._conditions[column] = Condition(test, Notation(decimal, delimiter))

    def _converted(
        self, batch: Batch, positions: np.ndarray, reading: Reading
    ) -> tuple[dict[str, pa.Array], np.ndarray]:
        """Return the cells of the rows that are kept, and which of the batch's rows."""
        rows, converters = np.arange(len(positions)), self._converters

        @contextlib.contextmanager
        def located(column: ColumnName, notation: Notation) -> Iterator[None]:
            try:
                yield
            except CellError as error:
                where = f"{reading.at(batch.lines[rows[error.row]])}, column {column!r}"
                if isinstance(error, NestedValueError):
                    raise ValueError(f"{where}: {error.advice(column)}") from None
                kind = _ProvisionalError if notation.is_used else ValueError
                raise kind(f"{where}: {error}") from None

        kept = np.ones(len(rows), bool)
        for column, condition in self._conditions.items():
            ranks = (
                self._ranks[column].take(positions) if column in self._ranks else None
            )
            with located(column, condition.notation):
                kept &= condition(
                    batch.columns[column], batch.nested.get(column), ranks
                )
        self._unmatched += int((~kept).sum())
        for feature in (self._features or {}).values():
            if isinstance(feature, ComposedFeature):
                batch = with_composed(batch, feature, kept, reading)
        for converter in converters.values():
            kept &= ~_nested_rows(batch, converter, kept, reading)
        cells = {name: batch.columns[c.column] for name, c in converters.items()}
        cells, rows = _only(cells, rows, kept)

        kept = np.ones(len(rows), bool)
        for name, converter in converters.items():
            column = converter.column
            with located(column, converter.notation):
                cells[name] = converter.prepare(cells[name], column in batch.untyped)
            if cells[name].null_count and reading.skips_bad_rows:
                missing = np.flatnonzero(kept & np.asarray(cells[name].is_null()))
                kept[missing] = False
                for line in batch.lines[rows[missing[:1]]]:
                    fault = f"{reading.at(line)}, column {column!r}: {MISSING}"
                    reading.reject(fault, len(missing))
        cells, rows = _only(cells, rows, kept)

        for name, converter in converters.items():
            with located(converter.column, converter.notation):
                cells[name] = converter.convert(cells[name])
        return cells, rows


def _nested_rows(
    batch: Batch, converter: Converter, kept: np.ndarray, reading: Reading
) -> np.ndarray:
    """Mark the kept rows whose cell is the JSON of a list or an object.

    They are an error, unless bad rows are skipped.
    """
    column = converter.column
    cells, rows = batch.columns[column], kept & batch.nested.get(column, False)
    if converter.parses_lists and rows.any():
        rows &= np.asarray(pc.starts_with(cells, "{").fill_null(False))
    for row in np.flatnonzero(rows)[:1].tolist():
        problem = NestedValueError(row, json.loads(cells[row].as_py())).advice(column)
        fault = f"{reading.at(batch.lines[row])}, column {column!r}: {problem}"
        if not reading.skips_bad_rows:
            raise ValueError(fault)
        reading.reject(fault, int(rows.sum()))
    return rows


def _only(
    cells: dict[str, pa.Array], rows: np.ndarray, kept: np.ndarray
) -> tuple[dict[str, pa.Array], np.ndarray]:
    if kept.all():
        return cells, rows
    return {name: column.filter(kept) for name, column in cells.items()}, rows[kept]


class _ArrowOutput(contextlib.ExitStack):
    """Joins small batches into chunks of a few megabytes, and writes them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._stream = self.enter_context(open(folder / "table.arrow", "wb"))  # noqa: SIM115
        self._lines = self.enter_context(open(folder / "lines", "wb"))  # noqa: SIM115
        self._positions = self.enter_context(open(folder / "positions", "wb"))  # noqa: SIM115
        self._writer: pa.ipc.RecordBatchFileWriter | None = None
        self._tables: list[pa.Table] = []
        self._size = 0

    def add(self, table: pa.Table, lines: np.ndarray, positions: np.ndarray) -> None:
        if self._writer is None:
            self._writer = self.enter_context(
                pa.ipc.new_file(self._stream, table.schema)
            )
            self.callback(self._flush)
        self._lines.write(lines.astype("<i8").data)
        self._positions.write(positions.astype("<i8").data)
        self._tables.append(table)
        self._size += table.nbytes + 1024
        if self._size >= _CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        tables, self._tables, self._size = self._tables, [], 0
        if self._writer and tables:
            self._writer.write_table(pa.concat_tables(tables).combine_chunks())
