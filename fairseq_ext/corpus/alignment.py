"""Keeping the fields of a zip aligned when filters have dropped rows from them.

Each field's rows are traced back to their *origins*: their numbers before any filter,
with the datasets of a mix numbered one after another. A row whose origin was dropped
from any field is then dropped from all of them.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.corpus.routed import Wrapper
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.select.selection import Selection

logger = logging.getLogger(__name__)

Fields = dict[str, DatasetView]
_UNKNOWN = (
    "a filter dropped rows below the field {}, and there is no telling which rows of "
    "the other fields go with those that are left. Zip first, and then filter, mix or "
    "shuffle; or pass align=False to pair the rows as they stand"
)


class _Lineage(NamedTuple):
    """Where a dataset's rows come from."""

    #: The number of rows before any filter.
    total: int
    #: The origins of the rows that filters dropped, or None if they are unknown.
    lost: np.ndarray | None
    #: The origin of each row, or None if that is unknown or changes by epoch.
    origins: np.ndarray | None


_UNTRACEABLE = _Lineage(0, None, None)


def _is_filter(view: DatasetView) -> bool:
    if isinstance(view, Wrapper) and view.drop_reason:
        return any(len(rows) for rows in view.left_out(1))
    return bool(view.drop_reason)


def _filters(view: DatasetView) -> frozenset[DatasetView]:
    return frozenset(filter(_is_filter, view.descendants()))


def _parts_to_trace(view: DatasetView) -> Sequence[DatasetView]:
    """Return all the members of a mix, but only the most filtered field of a zip."""
    is_mix = isinstance(view, Wrapper) and view.names
    sizes = {len(part) for part in view.below if not part.traits.unsized}
    if is_mix or len(sizes) > 1:
        return view.below
    return [max(view.below, key=lambda part: len(_filters(part)))]


def _lineage(view: DatasetView, to_sources: bool) -> _Lineage:
    """Trace rows down to the sources, or only until there is no filter below."""
    if view.traits.unsized:
        return _UNTRACEABLE
    if not _filters(view) and not (to_sources and isinstance(view, Wrapper)):
        return _Lineage(len(view), np.empty(0, np.int64), np.arange(len(view)))
    total, lost, origins = 0, [], []
    parts = _parts_to_trace(view)
    for part in parts:
        below = _lineage(part, to_sources)
        if below.lost is None:
            return _UNTRACEABLE
        lost.append(below.lost + total)
        if below.origins is not None:
            origins.append(below.origins + total)
        total += below.total
    if (
        not isinstance(view, Wrapper)
        or view.traits.rows_vary
        or len(origins) < len(parts)
    ):
        return _Lineage(total, None if _is_filter(view) else np.concatenate(lost), None)
    if view.drop_reason:
        left_out = zip(origins, view.left_out(1), strict=True)
        lost += [of_part[rows] for of_part, rows in left_out]
    routes, back = view.parts(np.arange(len(view)), 1)
    # In a zip, the one field that was traced stands for whichever is routed to.
    routed = np.concatenate(
        [origins[child if len(parts) > 1 else 0][rows] for child, rows in routes]
    )
    return _Lineage(
        total, np.unique(np.concatenate(lost)), routed if back is None else routed[back]
    )


def _lineages(fields: Fields, to_sources: bool) -> list[_Lineage]:
    return [_lineage(field, to_sources) for field in fields.values()]


def _have_one_total(lineages: list[_Lineage]) -> bool:
    return len({lineage.total for lineage in lineages}) == 1


def _all_equal(arrays: Sequence[np.ndarray | None]) -> bool:
    """Say whether all the arrays are known, and the same."""
    first = arrays[0]
    return first is not None and all(
        array is not None and np.array_equal(array, first) for array in arrays
    )


def lost_the_same_rows(fields: Fields) -> bool:
    """Say whether all the fields have lost the same rows, which may be none."""
    return len({_filters(field) for field in fields.values()}) == 1 or any(
        _all_equal([lineage.lost for lineage in _lineages(fields, to_sources)])
        for to_sources in (False, True)
    )


def aligned(fields: Fields, shortest: bool) -> Fields:
    """Return the fields, each without the rows that any other has lost."""
    if lost_the_same_rows(fields):
        return fields
    filtered = [name for name, field in fields.items() if _filters(field)]
    unknown = _UNKNOWN.format(" and ".join(map(repr, filtered)))
    lineages = _lineages(fields, to_sources=False)
    if len(filtered) == 1 and any(lineage.lost is None for lineage in lineages):
        # Beside one filtered stream, the other fields may be meant to count its rows.
        logger.warning("%s", unknown)
        return fields
    if not _have_one_total(lineages):
        deeper = _lineages(fields, to_sources=True)
        if _have_one_total(deeper):
            lineages = deeper
        elif len(filtered) == 1 and not (
            shortest and len({len(field) for field in fields.values()}) > 1
        ):
            return fields  # The other fields were made for the rows that are left.
        elif not shortest:
            counts = (
                f"{name!r} had {lineage.total:,} rows"
                for name, lineage in zip(fields, lineages, strict=True)
            )
            raise ValueError(
                f"the fields are not aligned: {', but '.join(counts)}. Each needs one "
                "row for every row of the others; or pass align=False"
            )
    masks = _rows_to_drop(lineages, shortest)
    if masks is None:
        raise ValueError(unknown)
    reason = reasons_of(fields)
    return {
        name: Selection(field, np.flatnonzero(mask), reason) if mask.any() else field
        for (name, field), mask in zip(fields.items(), masks, strict=True)
    }


def _rows_to_drop(lineages: list[_Lineage], shortest: bool) -> list[np.ndarray] | None:
    """Return a mask for each field, or None if no masks would align the fields."""
    lost = [each.lost for each in lineages if each.lost is not None]
    origins = [each.origins for each in lineages if each.origins is not None]
    if not len(lost) == len(origins) == len(lineages):
        return None
    masks = [np.isin(of_field, np.concatenate(lost)) for of_field in origins]
    kept = [of_field[~mask] for of_field, mask in zip(origins, masks, strict=True)]
    if shortest:
        size = min(map(len, kept))
        kept = [of_field[:size] for of_field in kept]
    return masks if _all_equal(kept) else None


def reasons_of(fields: Fields) -> str:
    """Return all the reasons for which the fields dropped rows, as one."""
    reasons = (drop.reason for field in fields.values() for drop in field.drops(1))
    return ", ".join(dict.fromkeys(reasons))
