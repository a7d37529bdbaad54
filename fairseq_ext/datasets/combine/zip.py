"""Joining datasets row by row."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import BARE, NO_TENSOR, Lengths
from fairseq_ext.datasets.facade import Facade, inner_view
from fairseq_ext.datasets.select.selection import Selection
from fairseq_ext.datasets.sources.stream import UNKNOWN_SIZE
from fairseq_ext.datasets.view import DatasetView, Ticket
from fairseq_ext.samples.rows import Column, Rows, Samples


class _Zip(DatasetView):
    def __init__(
        self, fields: dict[str, DatasetView], as_tuples: bool, shortest: bool
    ) -> None:
        self._fields, self._as_tuples, self._shortest = fields, as_tuples, shortest

    @property
    def children(self) -> Sequence[DatasetView]:
        return list(self._fields.values())

    def __len__(self) -> int:
        if not self.sized:
            raise TypeError(UNKNOWN_SIZE.format("zip"))
        return min(map(len, self.children))

    def _joined(self, parts: list[Samples]) -> Samples:
        if self._as_tuples:
            return list(zip(*parts, strict=True))
        return Rows(dict(zip(self._fields, map(_column, parts), strict=True)))

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return self._joined([f.fetch(indices, epoch) for f in self._fields.values()])

    def _named(self, parts: list[Lengths]) -> Lengths:
        lengths = {
            name if field == BARE else f"{name}.{field}": column
            for name, part in zip(self._fields, parts, strict=True)
            for field, column in part.items()
            if field != NO_TENSOR
        }
        return lengths or parts[0]

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return self._named([f.lengths(indices, epoch) for f in self._fields.values()])

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        return self._named([f.max_lengths(indices) for f in self._fields.values()])

    def pull(self, epoch: int) -> Iterator[Ticket]:
        if self.sized:
            yield from super().pull(epoch)
            return
        names = list(self._fields)
        rows = itertools.zip_longest(*(field.pull(epoch) for field in self.children))
        for position, tickets in enumerate(rows):
            ended = [ticket is None for ticket in tickets]
            if not any(ended):
                yield position, tickets
            elif self._shortest:
                return
            else:
                raise ValueError(
                    f"field {names[ended.index(True)]!r} ended after {position:,} "
                    f"rows, but {names[ended.index(False)]!r} goes on, so the "
                    "rows may be misaligned. If that is meant, pass shortest=True"
                )

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        if self.sized:
            return super().finish(tickets, epoch)
        return self._joined(
            [
                field.finish([parts[number] for _, parts in tickets], epoch)
                for number, field in enumerate(self.children)
            ]
        )

    def locate(self, index: int, epoch: int) -> str:
        places = (field.locate(index, epoch) for field in self.children)
        return " and ".join(dict.fromkeys(places))


def _column(samples: Samples) -> Column:
    if isinstance(samples, Rows) and samples.bare:
        return samples.columns[BARE]
    return list(samples)


class ZipDataset(Facade):
    """Row i of each dataset, as a dict by field name (or a tuple, from a list).

    Unequal lengths are an error, unless ``shortest``. A row that a filter dropped
    from one field is dropped from all of them, so the fields stay aligned.

    Example:
        >>> ZipDataset({"word": ["a", "b"], "label": [0, 1]})[1]
        {'word': 'b', 'label': 1}
    """

    def __init__(
        self, datasets: Mapping[str, Any] | Sequence[Any], *, shortest: bool = False
    ) -> None:
        pairs = (
            datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
        )
        fields = {str(name): inner_view(dataset) for name, dataset in pairs}
        if not fields:
            raise ValueError("a zip needs at least one dataset")
        as_tuples = not isinstance(datasets, Mapping)
        wholes, kept = zip(
            *(field.unfiltered() for field in fields.values()), strict=True
        )
        filters = [rows for rows in kept if rows is not None]
        if filters and all(w.sized and len(w) == len(wholes[0]) for w in wholes):
            whole = _Zip(dict(zip(fields, wholes, strict=True)), as_tuples, shortest)
            dropped = np.setdiff1d(
                np.arange(len(whole)), reduce(np.intersect1d, filters)
            )
            reasons = (d.reason for field in fields.values() for d in field.drops(1))
            super().__init__(
                Selection(whole, dropped, ", ".join(dict.fromkeys(reasons)))
            )
            return
        if not shortest:
            # Two filters can leave equal lengths from unequal files.
            sides = wholes if len(filters) > 1 else fields.values()
            _check_lengths(dict(zip(fields, sides, strict=True)))
        super().__init__(_Zip(fields, as_tuples, shortest))


def _check_lengths(fields: dict[str, DatasetView]) -> None:
    sized = {name: field for name, field in fields.items() if field.sized}
    if len(set(map(len, sized.values()))) > 1:
        counts = [
            f"{name!r} has {len(field):,} rows"
            + (f" (to {field.locate(len(field) - 1, 1)})" if len(field) else "")
            for name, field in sized.items()
        ]
        raise ValueError(
            f"the fields are not aligned: {', but '.join(counts)}. Each needs one row "
            "for every row of the others"
        )
