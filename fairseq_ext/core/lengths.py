"""Row lengths by field, and fairseq's limits on them.

``source`` and ``target`` are the only field names with a meaning here. They are
fairseq's own, for any task: its size tuples list them in that order, and ``ntokens``
counts the target. Other fields are taken in the order that the dataset gives them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

#: For each field, the length of each row.
Lengths = dict[str, np.ndarray]
_Limit = float | Sequence[float | None] | None
#: fairseq's limit on lengths: one for all fields, one for each in order, or by name.
MaxPositions = _Limit | Mapping[str, _Limit]

#: The field name used for a sample that is a single tensor, not a dict.
BARE = "tokens"
#: The field name used for a sample that holds no tensor. Its length is 1.
NO_TENSOR = "row"
#: Rows handled at a time in a pass over a corpus: few enough for the CPU's cache.
BLOCK_ROWS = 1 << 16


def blocks(start: int, stop: int, step: int = BLOCK_ROWS) -> Iterator[np.ndarray]:
    """Yield ``arange(start, stop)`` in pieces."""
    for first in range(start, stop, step):
        yield np.arange(first, min(first + step, stop))


def evenly(size: int, most: int) -> np.ndarray:
    """Choose at most ``most`` evenly spaced rows."""
    return np.linspace(0, size - 1, min(size, most), dtype=np.int64)


def longest(lengths: Lengths) -> np.ndarray:
    """Return each row's greatest length, which is its cost against --max-tokens."""
    return reduce(np.maximum, lengths.values())


def counted_field(lengths: Lengths) -> str:
    return next(field for field in ("target", "source", *lengths) if field in lengths)


def counted(lengths: Lengths) -> np.ndarray:
    """Return the tokens that each row adds to ``ntokens``: its target, else input."""
    return lengths[counted_field(lengths)]


def in_fairseq_order(lengths: Lengths) -> Lengths:
    """Put source and target first, where fairseq's size tuples have them."""
    if "source" in lengths and "target" in lengths:
        return {"source": lengths["source"], "target": lengths["target"], **lengths}
    return lengths


def join_lengths(parts: list[Lengths]) -> Lengths:
    """Concatenate by field; a part that lacks a field has length 0 there."""
    if len(parts) == 1:
        return parts[0]
    if all(len(part) == 1 for part in parts):  # The one field may have several names.
        columns = [column for part in parts for column in part.values()]
        return {next(iter(parts[0])): np.concatenate(columns)}
    return {
        field: np.concatenate(
            [
                part[field] if field in part else np.zeros_like(counted(part))
                for part in parts
            ]
        )
        for field in dict.fromkeys(field for part in parts for field in part)
    }


def limits_by_field(
    lengths: Lengths, max_positions: MaxPositions, max_tokens: int | None = None
) -> dict[str, float]:
    """Return the greatest length allowed in each field that has a limit."""
    fields = list(in_fairseq_order(lengths))
    given: Mapping[str, _Limit]
    if isinstance(max_positions, Mapping):
        given = {field: max_positions.get(field) for field in fields}
    elif not isinstance(max_positions, Sequence):
        given = dict.fromkeys(fields, max_positions)
    elif len(fields) == 1 and fields != ["source"]:
        given = {fields[0]: max_positions}  # A lone field must fit every limit.
    else:
        given = dict(zip(fields, max_positions, strict=False))
    limits = {}
    for field in fields:
        value = given.get(field)
        values = [*(value if isinstance(value, Sequence) else [value]), max_tokens]
        if any(limit is not None for limit in values):
            limits[field] = min(limit for limit in values if limit is not None)
    return limits


def too_long(
    lengths: Lengths, max_positions: MaxPositions, max_tokens: int | None = None
) -> np.ndarray | None:
    """Return a mask of the rows over a limit, or None if there is no such row."""
    masks = [
        lengths[field] > limit
        for field, limit in limits_by_field(lengths, max_positions, max_tokens).items()
        if int(lengths[field].max(initial=0)) > limit
    ]
    return reduce(np.logical_or, masks) if masks else None
