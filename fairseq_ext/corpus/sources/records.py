"""CSV, TSV, JSON, Parquet, Arrow and TMX, as a source of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fairseq_ext.cache.fingerprint import joint_key, scan_key
from fairseq_ext.core.errors import printable_errors
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.lengths import NO_TENSOR, Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.contract import Drop
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Origin, Places
from fairseq_ext.formats.streams import list_files
from fairseq_ext.formats.tables.features import ColumnName, Feature, ImageFeature
from fairseq_ext.formats.tables.options import RowRules, TableOptions
from fairseq_ext.formats.tables.parts import Notes
from fairseq_ext.formats.tables.table import Table
from fairseq_ext.formats.texts import Text
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Column, Rows, Samples

__all__ = ["Feature", "ImageFeature", "RecordDataset"]

Transform = Callable[[dict[str, Any]], Any]


class RecordDataset(DatasetView):
    """One dict for every row of a table.

    Numbers and lists of numbers are tensors; text, bytes and all else are Python
    objects. The files are read once, into the cache, and mapped from there. A missing
    or unfit value in a column that is used is an error with its line.

    Args:
        files: A path, a glob, or several; plain or compressed.
        features: For each field, a ``Feature`` or ``ImageFeature``, or just a column's
            name or position. In JSON and Parquet, a name such as ``a.0.b`` leads into
            objects and lists. By default, every column under its own name.
        format: ``csv``, ``tsv``, ``jsonl``, ``parquet``, ``arrow`` or ``tmx``. By
            default, the extension tells.
        header: Whether CSV and TSV files name their columns. By default they do, but
            it must be given if all columns are chosen by position.
        delimiter: The character between cells; by default comma, semicolon, tab or
            bar, whichever fits.
        encoding: UTF-8 by default. A byte-order mark overrides it.
        decimal: ``"."`` or ``","``. Needed only where values like 1,234 leave it open.
        quoting: Whether quotes enclose cells. By default they do in CSV, and in TSV
            only if the file shows that a spreadsheet wrote them.
        skip_lines: Lines to skip at the top of each file.
        where: Keeps the rows whose columns match, as in ``{"score": {"min": 1}}``
            or, for the better half, ``{"score": {"top": 0.5}}``.
        bad_rows: ``"skip"`` drops and counts rows that are broken or lack a value.
        required: The fields of text in which an empty cell is a missing value.
        prefix: Put before the name of every field.
        transforms: Functions from a sample to a sample, applied at each read.
        options: Any other field of ``TableOptions``.

    Example:
        >>> features = {"text": Feature("text", str), "label": "category"}
        >>> rows = RecordDataset("test.csv", features)  # doctest: +SKIP
    """

    @printable_errors()
    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        features: Mapping[str, Feature | ImageFeature | ColumnName] | None = None,
        *,
        format: str | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        quoting: bool | None = None,
        skip_lines: int = 0,
        where: Mapping[ColumnName, Any] | None = None,
        bad_rows: str = "error",
        required: Sequence[str] = (),
        prefix: str = "",
        transforms: Transform | Sequence[Transform] = (),
        **options: Any,
    ) -> None:
        if features is not None and not (isinstance(features, Mapping) and features):
            raise ValueError(
                "features must map fields to columns, such as {'label': 'category'}, "
                f"not {features!r}"
            )
        self._features = {
            field: spec if isinstance(spec, (Feature, ImageFeature)) else Feature(spec)
            for field, spec in (features or {}).items()
        }
        parsing = TableOptions(
            format, header, delimiter, encoding, decimal, quoting, skip_lines, **options
        )
        rules = RowRules(where or {}, bad_rows, required)
        self._table = Table(list_files(files), self._features or None, parsing, rules)
        self._fields = {prefix + name: name for name in self._table.fields}
        steps = [transforms] if callable(transforms) else list(transforms)
        self._transforms = Portable(steps)
        self.own_traits = Traits(
            runs_user_code=bool(steps or self._images), has_objects=True, own_ids=True
        )

    @property
    def _images(self) -> dict[str, ImageFeature]:
        return {n: f for n, f in self._features.items() if isinstance(f, ImageFeature)}

    @property
    def origin(self) -> Origin:
        """Gives a row's file and line. It holds no reference to the table's data."""
        return self._table.origin

    @property
    def files(self) -> list[Path]:
        return [Path(file) for file in self.origin.files]

    @property
    def fields(self) -> list[str]:
        return list(self._fields)

    @property
    def table(self) -> Table:
        return self._table

    @property
    def notes(self) -> Sequence[Notes]:
        """What the reader found out about each file."""
        return self._table.notes

    @property
    def rows_in_files(self) -> int:
        """The number of all the files' rows, dropped ones too."""
        return sum(notes.rows_in_file for notes in self.notes)

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Return some rows' positions among all the files' rows, dropped ones too."""
        return self._table.positions(rows)

    def column(self, field: str) -> pa.ChunkedArray:
        """Return a field's cells in all rows, before any transform."""
        return self._table.columns[self._stored_name(field)]

    def column_names(self, field: str) -> dict[str, str]:
        """Return the name that a field's column has in each file."""
        return self._table.column_names(self._stored_name(field))

    def texts(self, field: str) -> Sequence[Text]:
        return self._table.texts(self._stored_name(field))

    def numbers(self, field: str) -> np.ndarray | None:
        """Return a field as int64 if it holds integers, float64 if other numbers.

        Text that spells numbers counts. Other text gives None, but numbers with a
        stray "n/a" among them are an error with its line.
        """
        return self._table.numbers(self._stored_name(field))

    def _stored_name(self, field: str) -> str:
        if field not in self._fields:
            raise ValueError(f"there is no field {field!r}, only {self.fields}")
        return self._fields[field]

    def __len__(self) -> int:
        return len(self._table)

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return self.origin.places(indices)

    def locate(self, index: int, epoch: int) -> str:
        return self.origin(index)

    def checksum(self, epoch: int) -> str:
        return f"{len(self)}:{self._table.key}"

    def samples_key(self) -> str | None:
        # An image may be a file of its own, which the table's key does not cover.
        if self._images:
            return None
        layout = self._table.entries, self._fields, repr(self._features)
        return joint_key(layout, *map(scan_key, self._transforms.value))

    def drops(self, epoch: int) -> list[Drop]:
        return [Drop(why, rows, 0) for why, rows in self._table.dropped.items() if rows]

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        taken, fields = self._table.take(indices), self._fields.items()
        samples: Samples = Rows(
            {f: self._column(name, taken.field(name), indices) for f, name in fields}
        )
        for transform in self._transforms.value:
            samples = [transform(sample) for sample in samples]
            if any(sample is None for sample in samples):
                raise TypeError(f"{transform!r} returned None. Return the sample")
        return samples

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        images = self._images
        if self._transforms.value or not all(i.size for i in images.values()):
            return super().lengths(indices, epoch)
        lengths: Lengths = {}
        for field, name in self._fields.items():
            if name in images:
                lengths[field] = np.full(len(indices), images[name].size[0])
            elif self._table.shapes[name]:
                lengths[field] = self._table.list_lengths(name, indices)
        return lengths or {NO_TENSOR: np.ones(len(indices), np.int64)}

    def _column(self, name: str, cells: pa.Array, indices: np.ndarray) -> Column:
        feature = self._features.get(name)
        if isinstance(feature, ImageFeature):
            return list(
                map(torch.from_numpy, self._table.images(cells, feature, indices))
            )
        shape = self._table.shapes[name]
        if shape is None:
            return list(cells.to_pylist())
        flat = cells
        for _ in shape:
            flat = flat.flatten()
        values = flat.to_numpy(zero_copy_only=False, writable=True)
        if None not in shape:
            return values.reshape(len(indices), *shape)
        lengths = np.array(cells.value_lengths())
        if len(shape) == 1:
            return Ragged(values, lengths)
        whole = torch.from_numpy(values.reshape(-1, *shape[1:]))
        return list(whole.split(lengths.tolist()))
