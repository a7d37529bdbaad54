"""Tables, each file read once into an Arrow file in the cache."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.file_digests import file_digest, unchanged_check
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.errors import printable
from fairseq_ext.core.ragged import by_part, offsets_of
from fairseq_ext.formats.numbers import CellError, Notation
from fairseq_ext.formats.origin import Origin
from fairseq_ext.formats.tables.cell_types import (
    TEXT,
    NestedValueError,
    is_number,
    widened,
)
from fairseq_ext.formats.tables.conversion import column_numbers
from fairseq_ext.formats.tables.features import (
    ColumnName,
    Feature,
    Features,
    ImageFeature,
)
from fairseq_ext.formats.tables.options import (
    RowRules,
    TableOptions,
    file_key,
    table_key,
)
from fairseq_ext.formats.tables.parts import ColumnText, TablePart
from fairseq_ext.formats.tables.ranking import RANKED, RankedColumn
from fairseq_ext.formats.tables.writer import TableReader

logger = logging.getLogger(__name__)

MAX_BAD_SHARE = 0.1


class TooManyBadRowsError(ValueError):
    """Each file could be read, but the table as a whole has too many bad rows."""


def check_bad_rows(bad: int, rows: int, first_fault: str) -> None:
    """Log that rows have been skipped, or raise if they are too many."""
    if bad > MAX_BAD_SHARE * rows:
        raise TooManyBadRowsError(
            f"{bad:,} of {rows:,} rows are bad, and `bad_rows: skip` allows "
            f"{MAX_BAD_SHARE:.0%}: so many suggest that the file is misread. The "
            f"first is {first_fault}"
        )
    logger.warning("skipped %d of %d rows; the first is %s", bad, rows, first_fault)


class Table:
    """Typed columns, mapped from the cache. It pickles as paths.

    Attributes:
        key: Changes whenever the rows do. It is part of saved positions.
        entries: The names of its entries in the cache.
        dropped: For each reason, how many rows of the files were left out.
        notes: What the reader found out about each file.
    """

    def __init__(
        self,
        files: Sequence[Path],
        features: Features | None,
        options: TableOptions,
        rules: RowRules,
    ) -> None:
        self._decimal = options.decimal
        sources = shared_map(lambda file: _Source(file, options, rules), files)
        for column in rules.ranked_columns:
            _rank(sources, column)
        hashes = [source.digest for source in sources]
        formats = [source.options.format for source in sources]
        self.key = table_key(hashes, formats, features, options, rules)
        self._parts = _parts(sources, features)
        self._features, self.fields = features or {}, self._parts[0].schema.names
        self.entries = [part.folder.name for part in self._parts]
        self.origin = Origin(
            files,
            [len(part) for part in self._parts],
            lines=[part.folder / "lines" for part in self._parts],
            units=[part.notes.unit for part in self._parts],
        )
        self.notes = notes = [part.notes for part in self._parts]
        self.dropped = {
            "bad_rows": sum(note.bad_rows for note in notes),
            "where": sum(note.where for note in notes),
        }
        noted = zip(files, notes, strict=True)
        faults = [f"{file}{n.first_fault}" for file, n in noted if n.first_fault]
        rows = len(self) + sum(self.dropped.values())
        if faults:
            check_bad_rows(self.dropped["bad_rows"], rows, printable(faults[0]))

    def __len__(self) -> int:
        return sum(self.origin.counts)

    def __getstate__(self) -> dict[str, object]:
        mapped = "columns", "_chunks"
        return {name: value for name, value in vars(self).items() if name not in mapped}

    @cached_property
    def columns(self) -> dict[str, pa.ChunkedArray]:
        table = pa.concat_tables([part.table for part in self._filled])
        return dict(zip(self.fields, table.columns, strict=True))

    @cached_property
    def _filled(self) -> list[TablePart]:
        """The parts that have rows. An empty file's column types mean nothing."""
        return [part for part in self._parts if len(part)] or self._parts[:1]

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Return some rows' positions among all the files' rows, dropped ones too."""
        starts = offsets_of([note.rows_in_file for note in self.notes])
        positions = np.empty(len(rows), np.int64)
        for number, at, inner in by_part(offsets_of(self.origin.counts), rows):
            positions[at] = starts[number] + self._parts[number].positions[inner]
        return positions

    def column_names(self, field: str) -> dict[str, str]:
        """Return the name of a field's column in each file."""
        column = self._features.get(field, Feature(field)).column
        return {
            file: column if isinstance(column, str) else part.notes.names[column]
            for file, part in zip(self.origin.files, self._parts, strict=True)
            if isinstance(column, str) or column < len(part.notes.names)
        }

    def type_of(self, field: str) -> pa.DataType:
        return self._filled[0].schema.field(field).type

    @cached_property
    def shapes(self) -> dict[str, tuple[int | None, ...] | None]:
        """The shape of each field's tensors, or None if it holds objects."""
        return {field: self._shape_of(field) for field in self.fields}

    def _shape_of(self, field: str) -> tuple[int | None, ...] | None:
        kind, depth = self.type_of(field), 0
        while pa.types.is_large_list(kind):
            kind, depth = kind.value_type, depth + 1
        shape = getattr(self._features.get(field), "shape", None) or (None,) * depth
        # Lists of lists of any length do not make a tensor.
        return shape if is_number(kind) and None not in shape[1:] else None

    def images(
        self, cells: pa.Array, feature: ImageFeature, rows: np.ndarray
    ) -> Iterator[np.ndarray]:
        for cell, row in zip(cells, rows.tolist(), strict=True):
            try:
                yield feature.decode(
                    cell.as_py(), Path(self.origin.file_of(row)).parent
                )
            except ValueError as error:
                where = f"{self.origin(row)}, column {feature.column!r}"
                raise ValueError(f"{where}: {error}") from None

    def take(self, rows: np.ndarray) -> pa.StructArray:
        """Return some rows. Arrow's own ``take`` would first join all the chunks."""
        if not len(rows):
            return pa.array([], pa.struct(list(self._filled[0].schema)))
        groups = list(by_part(self._chunk_starts, rows))
        taken = [self._chunks[number].take(inner) for number, _, inner in groups]
        if len(taken) == 1:
            return taken[0]
        order = np.concatenate([places for _, places, _ in groups])
        return pa.concat_arrays(taken).take(order.argsort())

    @cached_property
    def _chunks(self) -> list[pa.StructArray]:
        """The columns' chunks, side by side, so that one call takes from them all."""
        chunks = zip(*(column.chunks for column in self.columns.values()), strict=True)
        return [pa.StructArray.from_arrays(own, self.fields) for own in chunks]

    @cached_property
    def _chunk_starts(self) -> np.ndarray:
        return offsets_of(list(map(len, self.columns[self.fields[0]].chunks)))

    def list_lengths(self, field: str, rows: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(rows), np.int64)
        for number, places, inner in by_part(self._chunk_starts, rows):
            offsets = np.asarray(self.columns[field].chunk(number).offsets)
            lengths[places] = offsets[inner + 1] - offsets[inner]
        return lengths

    def texts(self, field: str) -> list[ColumnText]:
        """Return a text field, file by file."""
        if pa.types.is_nested(self.type_of(field)) and len(self):
            column = self._features.get(field, Feature(field)).column
            error = NestedValueError(0, self.columns[field][0].as_py())
            raise ValueError(
                f"{self.origin(0)}, column {column!r}: {error.advice(column)}"
            )
        if self.type_of(field) != TEXT:
            raise ValueError(
                f"field {field!r} of {self.origin.files[0]} holds "
                f"{self.type_of(field)}, not text. Declare it as Feature(column, str)"
            )
        starts = offsets_of(list(map(len, self._parts))).tolist()
        return [
            ColumnText(part, field, Path(file), functools.partial(self._locate, start))
            for part, file, start in zip(
                self._parts, self.origin.files, starts, strict=False
            )
        ]

    def _locate(self, start: int, row: int) -> str:
        return self.origin(start + row)

    def numbers(self, field: str) -> np.ndarray | None:
        """Return a field as numbers, or None. Each file has its own decimal mark."""
        parts, starts = [], offsets_of(self.origin.counts).tolist()
        for number, part in enumerate(self._parts):
            cells = self.columns[field][starts[number] : starts[number + 1]]
            if not len(cells):
                continue
            notation = Notation(self._decimal, part.notes.delimiter)
            try:
                values = column_numbers(cells, notation)
            except CellError as error:
                where = self.origin(starts[number] + error.row)
                raise ValueError(f"{where}, field {field!r}: {error}") from None
            if values is None:
                return None
            parts.append(values)
        return np.concatenate([np.empty(0, np.int64), *parts])


class _Source:
    """One of a table's files, with its hash and its options."""

    def __init__(self, file: Path, options: TableOptions, rules: RowRules) -> None:
        self.file, self.options = file, options.for_file(file)
        self.rules, self._check_unchanged = rules, unchanged_check(file)
        self.digest = file_digest(file)
        #: Each column that has `top` or `bottom`, with this file's number in it.
        self.ranked: dict[ColumnName, tuple[RankedColumn, int]] = {}

    def part(
        self, features: Features | None, kinds: Mapping[str, pa.DataType]
    ) -> TablePart:
        def build(folder: Path) -> None:
            ranks = {name: own.ranks(at) for name, (own, at) in self.ranked.items()}
            options, rules = self.options, self.rules
            TableReader(self.file, features, options, rules, kinds, ranks).write(folder)
            self._check_unchanged()

        key = file_key(self.digest, features, self.options, self.rules, kinds)
        for column, number in self.ranked.values():  # Ranks depend on the other files.
            key = digest(key, column.entries, number)
        return TablePart(cached_entry("tables", key, build, [self.file]))


def _rank(sources: Sequence[_Source], column: ColumnName) -> None:
    """Read one column of all rows of the files, for ``top`` and ``bottom``."""

    def read(source: _Source) -> TablePart:
        # The table's own reading, which follows, checks a header that is not declared.
        options = replace(source.options, header=source.options.header is not False)
        whole = _Source(source.file, options, RowRules(bad_rows=source.rules.bad_rows))
        return whole.part({RANKED: Feature(column, str, default="")}, {})

    files, decimal = [source.file for source in sources], sources[0].options.decimal
    ranked = RankedColumn(column, files, shared_map(read, sources), decimal)
    for number, source in enumerate(sources):
        source.ranked[column] = ranked, number


def _parts(sources: Sequence[_Source], features: Features | None) -> list[TablePart]:
    """Return a part for each file, in types that hold the values of them all."""
    first = [] if features else [sources[0].part(None, {})]
    fields = dict(features or {name: Feature(name) for name in first[0].schema.names})
    rest = sources[len(first) :]
    parts = first + shared_map(lambda source: source.part(fields, {}), rest)
    kinds, to_reread = {}, set()
    for name, feature in fields.items():
        if feature == Feature(feature.column, str):
            continue
        found = {n: p.schema.field(name).type for n, p in enumerate(parts) if len(p)}
        types = set(found.values())
        if len(types) < 2:
            continue
        if (wide := widened(*types)) is not None:
            kinds[name] = wide
        elif all(is_number(kind) or kind == TEXT for kind in types):
            # One file's class names may all look like numbers, and another's not.
            fields[name], wide = Feature(feature.column, str), TEXT
        else:
            raise ValueError(
                f"column {feature.column!r} has several types "
                f"({sorted(map(str, types))}) in {sources[0].file} and the files after "
                "it. Give it a dtype and a shape"
            )
        to_reread |= {number for number, kind in found.items() if kind != wide}
    return [
        sources[number].part(fields, kinds) if number in to_reread else part
        for number, part in enumerate(parts)
    ]
