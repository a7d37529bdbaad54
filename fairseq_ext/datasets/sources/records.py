"""CSV, TSV, JSON Lines and Parquet, as a source of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fairseq_ext.core.files import PathLike
from fairseq_ext.core.lengths import NO_TENSOR, Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.core.rules import flag
from fairseq_ext.datasets.traits import Traits
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.readers.columns import ColumnName, TableOptions
from fairseq_ext.readers.conversion import is_number
from fairseq_ext.readers.features import Feature, ImageFeature
from fairseq_ext.readers.origin import Origin
from fairseq_ext.readers.streams import list_files
from fairseq_ext.readers.tables import Table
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
        files: A path, a glob, or several; plain, gzip, xz or bzip2.
        features: For each field, a ``Feature`` or ``ImageFeature``, or just a column's
            name or position. By default, every column under its own name.
        format: ``csv``, ``tsv``, ``jsonl`` or ``parquet``; by default the extension.
        header: Whether CSV and TSV files name their columns.
        delimiter: What is between cells; by default comma, semicolon, tab or bar,
            whichever fits.
        encoding: UTF-8 by default. A byte-order mark overrides it.
        decimal: ``"."`` or ``","``. Needed only where values like 1,234 leave it open.
        quoting: Whether quotes enclose cells. By default they do in CSV, and in TSV
            only if the file shows that a spreadsheet wrote them.
        skip_lines: Lines to pass over at the top of each file.
        prefix: Put before the name of every field.
        transforms: Functions from a sample to a sample, applied at each read.

    Example:
        >>> features = {"text": Feature("text", str), "label": "category"}
        >>> rows = RecordDataset("test.csv", features)  # doctest: +SKIP
    """

    own_traits = Traits(runs_user_code=True, own_ids=True)

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        features: Mapping[str, Feature | ImageFeature | ColumnName] | None = None,
        *,
        format: str | None = None,
        header: bool = True,
        delimiter: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        quoting: bool | None = None,
        skip_lines: int = 0,
        prefix: str = "",
        transforms: Transform | Sequence[Transform] = (),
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
        options = TableOptions(
            format,
            flag(header, "header"),
            delimiter,
            encoding,
            decimal,
            quoting,
            skip_lines,
        )
        self._table = Table(list_files(files), self._features or None, options)
        self._fields = {prefix + name: name for name in self._table.columns}
        steps = [transforms] if callable(transforms) else list(transforms)
        self._transforms = Portable(steps)

    @property
    def origin(self) -> Origin:
        """Gives a row's file and line, and keeps nothing else alive."""
        return self._table.origin

    @property
    def files(self) -> list[Path]:
        return [Path(file) for file in self.origin.files]

    @property
    def fields(self) -> list[str]:
        return list(self._fields)

    def column(self, field: str) -> pa.ChunkedArray:
        """Return a field's cells in all rows, before any transform."""
        return pa.chunked_array([self._table.columns[self._stored_name(field)]])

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

    def locate(self, index: int, epoch: int) -> str:
        return self.origin(index)

    def checksum(self, epoch: int) -> str:
        return f"{len(self)}:{self._table.folder.name}"

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        rows = Rows({f: self._cells(name, indices) for f, name in self._fields.items()})
        samples: Samples = rows
        for transform in self._transforms.value:
            samples = [transform(sample) for sample in samples]
            if any(sample is None for sample in samples):
                raise TypeError(f"{transform!r} returned None. Return the sample")
        return samples

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        images = self._images()
        if self._transforms.value or not all(i.size for i in images.values()):
            return super().lengths(indices, epoch)
        lengths: Lengths = {}
        for field, name in self._fields.items():
            cells = self._table.columns[name]
            if name in images:
                lengths[field] = np.full(len(indices), images[name].size[0])
            elif self._dimensions(name):
                offsets = np.asarray(cells.offsets)
                lengths[field] = offsets[indices + 1] - offsets[indices]
        return lengths or {NO_TENSOR: np.ones(len(indices), np.int64)}

    def _images(self) -> dict[str, ImageFeature]:
        return {n: f for n, f in self._features.items() if isinstance(f, ImageFeature)}

    def _dimensions(self, name: str) -> tuple[int | None, ...] | None:
        """Return the shape of a field's tensors, or None if it holds objects."""
        kind, depth = self._table.columns[name].type, 0
        while pa.types.is_large_list(kind):
            kind, depth = kind.value_type, depth + 1
        shape = getattr(self._features.get(name), "shape", None) or (None,) * depth
        # Lists of lists of any length do not make a tensor.
        return shape if is_number(kind) and None not in shape[1:] else None

    def _cells(self, name: str, indices: np.ndarray) -> Column:
        cells, feature = (
            self._table.columns[name].take(indices),
            self._features.get(name),
        )
        if isinstance(feature, ImageFeature):
            pairs = zip(cells.to_pylist(), indices.tolist(), strict=True)
            return [self._image(feature, cell, index) for cell, index in pairs]
        shape = self._dimensions(name)
        if shape is None:
            return list(cells.to_pylist())
        flat = cells
        for _ in shape:
            flat = flat.flatten()
        values = np.array(flat)
        if None not in shape:
            return values.reshape(len(indices), *shape)
        lengths = np.array(cells.value_lengths())
        if len(shape) == 1:
            return Ragged(values, lengths)
        whole = torch.from_numpy(values.reshape(-1, *shape[1:]))
        return list(whole.split(lengths.tolist()))

    def _image(self, feature: ImageFeature, cell: Any, index: int) -> torch.Tensor:
        folder = Path(self.origin.file_of(index)).parent
        try:
            return torch.from_numpy(feature.decode(cell, folder))
        except ValueError as error:
            where = f"{self.origin(index)}, column {feature.column!r}"
            raise ValueError(f"{where}: {error}") from None
