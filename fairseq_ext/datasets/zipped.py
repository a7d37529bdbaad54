"""Joining datasets row by row, and keeping them aligned where filters dropped rows."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fairseq_ext.core.rules import flag
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.corpus.lineage import Lineage
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.corpus.zip import StreamZip, Zip
from fairseq_ext.mix.record import mixes_within

Fields = dict[str, Corpus]


class ZipDataset(Composed):
    """Row i of each dataset, as a dict by field name (or a tuple, from a list).

    Unequal lengths are an error, unless ``shortest``. A row that a filter dropped
    from one field is dropped from all of them, so the fields stay aligned; where that
    row cannot be found, it is an error. ``align=False`` pairs the rows as they stand.

    Example:
        >>> ZipDataset({"word": ["a", "b"], "label": [0, 1]})[1]
        {'word': 'b', 'label': 1}
    """

    def __init__(
        self,
        datasets: Mapping[str, Any] | Sequence[Any],
        *,
        shortest: bool = False,
        align: bool = True,
    ) -> None:
        as_tuples = not isinstance(datasets, Mapping)
        pairs = (
            datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
        )
        fields = {str(name): as_corpus(dataset) for name, dataset in pairs}
        if not fields:
            raise ValueError("a zip needs at least one dataset")
        sized = {n: f for n, f in fields.items() if not f.traits.unsized}
        if flag(align, "align"):
            _check_draws(sized)
            both = _intersected(fields, as_tuples) if sized == fields else None
            if both is not None:
                super().__init__(both)
                return
            fields = _aligned(fields, shortest)
        if not flag(shortest, "shortest"):
            _check_lengths({name: fields[name] for name in sized})
        if len(sized) < len(fields):
            super().__init__(Corpus(StreamZip(fields, as_tuples, shortest)))
        else:
            super().__init__(Corpus(Zip(_unwrapped(fields), as_tuples)))


def _unwrapped(fields: Fields) -> dict[str, DatasetView]:
    """Return the source in place of each record that adds nothing to it."""
    return {
        name: field.source
        if not (field.rows or field.steps or field.unread)
        and field.shuffle == field.source.shuffle
        else field
        for name, field in fields.items()
    }


def _intersected(fields: Fields, as_tuples: bool) -> Corpus | None:
    """Zip the fields as they were before their filters; keep the rows that all kept.

    Returns None if no field has a filter of its own, or they differed even before.
    """
    found = {name: field.unfiltered() for name, field in fields.items()}
    wholes = {name: whole for name, (whole, _) in found.items()}
    kept = [rows for _, rows in found.values() if rows is not None]
    has_one_size = len(set(map(len, wholes.values()))) == 1
    if not (kept and has_one_size and _lost_the_same_rows(wholes)):
        return None
    whole = Corpus(Zip(_unwrapped(wholes), as_tuples))
    dropped = np.setdiff1d(np.arange(len(whole)), reduce(np.intersect1d, kept))
    return whole.without(dropped, _reasons_of(fields))


def _aligned(fields: Fields, shortest: bool) -> Fields:
    """Drop from each field the rows that others lost inside a cache, mix or wrapper."""
    if _lost_the_same_rows(fields):
        return fields
    filtered = [name for name, field in fields.items() if field.filters_applied()]
    lineages = _lineages(fields, to_sources=False)
    is_known = all(lineage.lost is not None for lineage in lineages)
    if is_known and not _have_one_total(lineages):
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
        raise ValueError(
            f"a filter dropped rows below the field {' and '.join(map(repr, filtered))}"
            ", and there is no telling which rows of the other fields go with those "
            "that are left. Zip first, and then filter, mix or shuffle; or pass "
            "align=False to pair the rows as they stand"
        )
    return {
        name: field.without(np.flatnonzero(mask), _reasons_of(fields))
        for (name, field), mask in zip(fields.items(), masks, strict=True)
    }


def _lineages(fields: Fields, to_sources: bool) -> list[Lineage]:
    return [field.lineage(to_sources) for field in fields.values()]


def _have_one_total(lineages: list[Lineage]) -> bool:
    return len({lineage.total for lineage in lineages}) == 1


def _all_equal(arrays: Sequence[np.ndarray | None]) -> bool:
    """Say whether all the arrays are known, and the same."""
    first = arrays[0]
    return first is not None and all(
        array is not None and np.array_equal(array, first) for array in arrays
    )


def _lost_the_same_rows(fields: Fields) -> bool:
    """Say whether all the fields have lost the same rows, which may be none."""
    return len({field.filters_applied() for field in fields.values()}) == 1 or any(
        _all_equal([lineage.lost for lineage in _lineages(fields, to_sources)])
        for to_sources in (False, True)
    )


def _rows_to_drop(lineages: list[Lineage], shortest: bool) -> list[np.ndarray] | None:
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


def _reasons_of(fields: Fields) -> str:
    """Return all the reasons for which the fields dropped rows, as one."""
    reasons = (drop.reason for field in fields.values() for drop in field.drops(1))
    return ", ".join(dict.fromkeys(reasons))


def _check_draws(fields: Fields) -> None:
    """Refuse fields that are separate mixes by tokens, as their quotas would differ."""
    token_mixes = {
        name: {mix for mix in mixes_within(field) if mix.quota_tree.by_tokens}
        for name, field in fields.items()
    }
    names = [name for name, mixes in token_mixes.items() if mixes]
    if len(names) > 1 and len(set().union(*token_mixes.values())) > 1:
        raise ValueError(
            f"the fields {names[0]!r} and {names[1]!r} are each mixed by their own "
            "tokens, so they would draw different rows. Zip each corpus, and then mix"
        )


def _check_lengths(fields: Fields) -> None:
    if len(set(map(len, fields.values()))) > 1:
        counts = [
            f"{name!r} has {len(field):,} rows"
            + (f" (to {field.locate(len(field) - 1, 1)})" if len(field) else "")
            for name, field in fields.items()
        ]
        raise ValueError(
            f"the fields are not aligned: {', but '.join(counts)}. Each needs one row "
            "for every row of the others"
        )
