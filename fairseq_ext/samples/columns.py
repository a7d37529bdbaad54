"""Handing samples to a user's function, and taking its results, a column at a time."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.rows import Column, Rows, Samples, values_of, widened
from fairseq_ext.samples.trees import are_atoms, private_copy, transposed

_kind_of = operator.attrgetter("dtype", "ndim", "is_cpu", "layout")
_TOKENS = torch.int64, 1, True, torch.strided


@contextlib.contextmanager
def lent(samples: Samples) -> Iterator[Samples]:
    """Yield copies of the samples, which a function may edit in place.

    The tensors of a ragged column are views of one copy of it, since that is several
    times quicker than a copy of each.
    """
    if not isinstance(samples, Rows):
        yield _copies(list(samples))
        return
    columns: dict[str, Column] = {}
    views = []
    for name, column in samples.columns.items():
        if isinstance(column, Ragged):
            lengths = column.lengths.tolist()
            # "Unsafe" only for autograd, which has no history here.
            tensors = torch.unsafe_split_with_sizes(widened(column.flat()), lengths)
            views.append((tensors, lengths))
            columns[name] = list(tensors)
        elif isinstance(column, list):
            columns[name] = _copies(column)
        else:
            columns[name] = values_of(name, column)
    yield Rows(columns, bare=samples.bare)
    for tensors, lengths in views:
        now = list(map(torch.Tensor.numel, tensors))
        if now != lengths and any(map(operator.gt, now, lengths)):
            raise ValueError(
                "the function made a tensor longer in place, as resize_ does, which "
                "writes over the next row. Make a new tensor, as torch.cat does"
            )


def _copies(values: list[Any]) -> list[Any]:
    return list(values) if are_atoms(values) else list(map(private_copy, values))


def packed_column(values: list[Any]) -> Column:
    """Return vectors of token ids as one ``Ragged``, and other values as they are."""
    are_tensors = set(map(type, values)) == {torch.Tensor}
    if not (are_tensors and set(map(_kind_of, values)) == {_TOKENS}):
        return values
    lengths = np.fromiter(map(torch.Tensor.numel, values), np.int64, len(values))
    return Ragged(torch.cat(values).numpy(), lengths)


def packed(samples: list[Any]) -> Samples:
    """Return the samples as columns, if they are token vectors or dicts of one kind."""
    table = transposed(samples)
    if table is not None:
        return Rows({name: packed_column(values) for name, values in table.items()})
    column = packed_column(samples)
    return Rows.of(column) if isinstance(column, Ragged) else samples
