"""A batch of samples held as columns."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fairseq_ext.core.lengths import BARE
from fairseq_ext.core.ragged import Ragged

Sample = Any
Samples = Sequence[Sample]
#: Token sequences of unequal length, an array with one entry a row, or any objects.
Column = Ragged | np.ndarray | list[Any]


class Rows(Sequence[Sample]):
    """Named columns that also read as a sequence of samples.

    A sample is a dict of fresh tensors (int64 for ragged integers) and objects; an
    ``id`` is an int. With ``bare``, a sample is the value of the only column.
    """

    __slots__ = ("bare", "columns")

    def __init__(self, columns: dict[str, Column], *, bare: bool = False) -> None:
        self.columns = columns
        self.bare = bare

    @classmethod
    def of(cls, column: Column) -> Rows:
        """Return rows whose samples are the values of ``column``."""
        return cls({BARE: column}, bare=True)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator[Sample]:
        if self.bare:
            return iter(values_of(BARE, self.columns[BARE]))
        samples: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for name, column in self.columns.items():
            for sample, value in zip(samples, values_of(name, column), strict=True):
                sample[name] = value
        return iter(samples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            columns = {name: _take(c, index) for name, c in self.columns.items()}
            return Rows(columns, bare=self.bare)
        sample = {name: _value(name, c, index) for name, c in self.columns.items()}
        return sample[BARE] if self.bare else sample

    def replace(self, name: str, column: Column) -> Rows:
        """Return new rows, with one column added or replaced."""
        return Rows({**self.columns, name: column}, bare=self.bare)


def widened(values: np.ndarray) -> torch.Tensor:
    """Return a new tensor of the values, in int64 if they are integers."""
    dtype = np.int64 if values.dtype.kind in "iu" else values.dtype
    return torch.from_numpy(values.astype(dtype))


def values_of(name: str, column: Column) -> list[Any]:
    """Return what each sample holds of a column."""
    if isinstance(column, list):
        return column
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return (
            column.tolist()
            if name == "id"
            else list(torch.from_numpy(column.copy()).unbind())
        )
    return [_value(name, column, index) for index in range(len(column))]


def _value(name: str, column: Column, index: int) -> Any:
    if isinstance(column, list):
        return column[index]
    if isinstance(column, Ragged):
        return widened(column.row(index))
    if name == "id":
        return column[index].item()
    return torch.from_numpy(np.array(column[index]))


def _take(column: Column, rows: np.ndarray | slice) -> Column:
    if isinstance(column, Ragged):
        return column.take(rows)
    if isinstance(rows, slice) or isinstance(column, np.ndarray):
        return column[rows]
    return [column[row] for row in rows.tolist()]


def take(samples: Samples, rows: np.ndarray) -> Samples:
    """Return the samples at ``rows``."""
    if isinstance(samples, Rows):
        return samples[rows]
    return [samples[row] for row in rows.tolist()]


def concatenate(parts: Sequence[Samples]) -> Samples:
    """Join batches of samples, as columns if they all have the same ones."""
    if len(parts) == 1:
        return parts[0]
    tables = [part for part in parts if isinstance(part, Rows)]
    if tables and len(tables) == len(parts):
        names, bare = tables[0].columns.keys(), tables[0].bare
        if all(t.columns.keys() == names and t.bare == bare for t in tables):
            columns = {n: _join(n, [t.columns[n] for t in tables]) for n in names}
            return Rows(columns, bare=bare)
    return [sample for part in parts for sample in part]


def _join(name: str, columns: list[Any]) -> Column:
    if all(isinstance(column, Ragged) for column in columns):
        return Ragged.concatenate(columns)
    arrays = all(isinstance(column, np.ndarray) for column in columns)
    if arrays and len({(column.shape[1:], column.dtype) for column in columns}) == 1:
        return np.concatenate(columns)
    return [value for column in columns for value in values_of(name, column)]


def as_rows(samples: Samples) -> Rows:
    """Return dicts as one column for each key, and other samples as a bare column."""
    if isinstance(samples, Rows):
        return samples
    if not samples or not all(isinstance(sample, Mapping) for sample in samples):
        return Rows.of(list(samples))
    names = dict.fromkeys(name for sample in samples for name in sample)
    return Rows({name: [sample.get(name) for sample in samples] for name in names})


def token_column(rows: Rows, field: str) -> Ragged:
    """Return a field as ``Ragged`` tokens. Raise if it is missing, or is not tokens."""
    column = rows.columns.get(BARE if rows.bare else field)
    if isinstance(column, Ragged):
        return column
    if column is None:
        raise ValueError(
            f"the samples have no field {field!r}; they have "
            f"{', '.join(map(repr, rows.columns))}"
        )
    arrays = [np.asarray(value) for value in column]
    for value, array in zip(column, arrays, strict=True):
        if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
            raise ValueError(
                f"field {field!r} must hold a vector of token ids in every sample, "
                f"but one holds {str(value)[:60]!r}"
            )
    return Ragged.from_rows(arrays)


def with_ids(samples: Samples, indices: np.ndarray, *, add: bool = False) -> Samples:
    """Set each sample's integer ``id`` to its index; with ``add``, even if absent."""
    if isinstance(samples, Rows):
        ids = samples.columns.get("id")
        is_numbered = isinstance(ids, list | np.ndarray) and any(
            isinstance(value, numbers.Integral) for value in ids
        )
        if not samples.bare and (add or is_numbered):
            return samples.replace("id", indices)
        if not samples.bare:
            return samples
        if not isinstance(samples.columns[BARE], list):
            return Rows({"id": indices, **samples.columns}) if add else samples
    pairs = zip(samples, indices.tolist(), strict=True)
    return [_with_id(sample, index, add) for sample, index in pairs]


def has_id(sample: Sample) -> bool:
    """Say whether a sample has an id that ``with_ids`` can replace."""
    return "id" in sample if isinstance(sample, dict) else _has_index(sample)


def _has_index(sample: Sample) -> bool:
    """fairseq's speech samples are dataclasses, which call their id ``index``."""
    fields = getattr(type(sample), "__dataclass_fields__", ())
    return "index" in fields


def _with_id(sample: Sample, index: int, add: bool) -> Sample:
    if isinstance(sample, dict):
        if add or isinstance(sample.get("id"), numbers.Integral):
            sample = sample.copy()
            sample["id"] = index
    elif _has_index(sample):
        return dataclasses.replace(sample, index=index)
    elif add and isinstance(sample, torch.Tensor):
        return {"id": index, BARE: sample}
    return sample
