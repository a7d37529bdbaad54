"""Keeping the fields of a zip aligned when filters have dropped rows from them."""

import logging
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.datasets.select.selection import Selection
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import Wrapper

logger = logging.getLogger(__name__)

Fields = dict[str, DatasetView]
_UNKNOWN = (
    "a filter dropped rows below the field {}, and there is no telling which rows of "
    "the other fields go with those that are left. Zip first, and then filter, mix or "
    "shuffle; or pass align=False to pair the rows as they stand"
)


class _Lineage(NamedTuple):
    """A dataset's rows as places among its sources' rows, laid end to end."""

    total: int
    #: The places that filters dropped, and the place of each row; None if unknown.
    lost: np.ndarray | None
    places: np.ndarray | None


def _is_filter(view: DatasetView) -> bool:
    if isinstance(view, Wrapper) and view.drop_reason:
        return any(map(len, view.left_out(1)))
    return bool(view.drop_reason)


def _filters(view: DatasetView) -> frozenset[DatasetView]:
    return frozenset(filter(_is_filter, view.descendants()))


def _lineage(view: DatasetView, to_sources: bool) -> _Lineage:
    """Follow rows down to the sources, or only until there is no filter below."""
    if view.traits.unsized:
        return _Lineage(0, None, None)
    if not _filters(view) and not (to_sources and isinstance(view, Wrapper)):
        return _Lineage(len(view), np.empty(0, np.int64), np.arange(len(view)))
    parts = view.below
    if (
        not getattr(view, "names", ())
        and len({len(p) for p in parts if not p.traits.unsized}) < 2
    ):
        parts = [max(parts, key=lambda part: len(_filters(part)))]  # Fields, or one.
    below = [_lineage(part, to_sources) for part in parts]
    starts = offsets_of([part.total for part in below])
    if any(part.lost is None for part in below):
        return _Lineage(0, None, None)
    lost = [part.lost + start for part, start in zip(below, starts, strict=False)]
    is_known = not view.traits.rows_vary and all(p.places is not None for p in below)
    if not (is_known and isinstance(view, Wrapper)):
        return _Lineage(
            starts[-1], None if _is_filter(view) else np.concatenate(lost), None
        )
    tables = [part.places + start for part, start in zip(below, starts, strict=False)]
    if view.drop_reason:
        lost += [t[rows] for t, rows in zip(tables, view.left_out(1), strict=True)]
    routes, back = view.parts(np.arange(len(view)), 1)
    places = np.concatenate([tables[n % len(tables)][rows] for n, rows in routes])
    return _Lineage(
        starts[-1],
        np.unique(np.concatenate(lost)),
        places if back is None else places[back],
    )


def _alike(arrays: list[np.ndarray | None]) -> bool:
    return all(a is not None and np.array_equal(a, arrays[0]) for a in arrays)  # type: ignore[arg-type]


def lose_alike(fields: Fields) -> bool:
    """Say whether all the fields have lost the same rows, which may be none."""
    return len({_filters(field) for field in fields.values()}) == 1 or any(
        _alike([_lineage(field, deep).lost for field in fields.values()])
        for deep in (False, True)
    )


def aligned(fields: Fields, shortest: bool) -> Fields:
    """Return the fields, each without the rows that any other has lost."""
    if lose_alike(fields):
        return fields
    names = [name for name, field in fields.items() if _filters(field)]
    unknown = _UNKNOWN.format(" and ".join(map(repr, names)))
    found, deeper = (
        [_lineage(f, deep) for f in fields.values()] for deep in (False, True)
    )
    if len(names) == 1 and any(lineage.lost is None for lineage in found):
        logger.warning("%s", unknown)  # Of a stream, the others may well count rows.
        return fields
    if len({lineage.total for lineage in found}) > 1:
        if len({lineage.total for lineage in deeper}) == 1:
            found = deeper
        elif len(names) == 1 and not (
            shortest and len(set(map(len, fields.values()))) > 1
        ):
            return fields  # The other fields were made for the rows that are left.
        elif not shortest:
            counts = (
                f"{n!r} had {f.total:,} rows"
                for n, f in zip(fields, found, strict=True)
            )
            raise ValueError(
                f"the fields are not aligned: {', but '.join(counts)}. Each needs one "
                "row for every row of the others; or pass align=False"
            )
    if any(lineage.lost is None or lineage.places is None for lineage in found):
        raise ValueError(unknown)
    lost = np.concatenate([lineage.lost for lineage in found])
    marks = [np.isin(lineage.places, lost) for lineage in found]  # type: ignore[arg-type]
    left = [lineage.places[~mark] for lineage, mark in zip(found, marks, strict=True)]  # type: ignore[index]
    if not _alike([rows[: min(map(len, left))] if shortest else rows for rows in left]):
        raise ValueError(unknown)
    reason = reasons_of(fields)
    return {
        name: Selection(field, np.flatnonzero(mark), reason) if mark.any() else field
        for (name, field), mark in zip(fields.items(), marks, strict=True)
    }


def reasons_of(fields: Fields) -> str:
    reasons = (drop.reason for field in fields.values() for drop in field.drops(1))
    return ", ".join(dict.fromkeys(reasons))
