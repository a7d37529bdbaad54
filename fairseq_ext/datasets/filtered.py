"""Dropping whole rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths, longest
from fairseq_ext.core.rules import count, exact
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.filtering import Criterion, filtered
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.samples.rows import Sample

Bound = int | Mapping[str, int]


class FilteredDataset(Composed):
    """The rows that pass every test. ``drops(epoch)`` counts the others by reason.

    A mix is filtered corpus by corpus, so its ratios and shares hold afterwards.
    Lengths that vary with noise are tested at their greatest, and ``predicate`` sees
    each row as it is in epoch 1.

    Args:
        predicate: Keeps the samples for which it is true.
        min_length: The least length of every field, or of some fields by name.
        max_length: The greatest, likewise.
        max_length_ratio: The greatest ratio of a row's longest field to its shortest.

    Example:
        >>> list(FilteredDataset(range(6), lambda n: n % 2))
        [1, 3, 5]
    """

    def __init__(
        self,
        dataset: Any,
        predicate: Callable[[Sample], Any] | None = None,
        *,
        min_length: Bound | None = None,
        max_length: Bound | None = None,
        max_length_ratio: float | None = None,
    ) -> None:
        criteria = []
        for name, bound in ("min_length", min_length), ("max_length", max_length):
            if bound is not None:
                for value in bound.values() if isinstance(bound, Mapping) else [bound]:
                    count(value, name, least=0)
                test = np.less if name == "min_length" else np.greater
                criteria.append(Criterion(name, partial(_beyond, test, bound)))
        if max_length_ratio is not None:
            ratio = exact(max_length_ratio, "max_length_ratio")
            if ratio < 1:
                raise ValueError(
                    f"max_length_ratio must be 1 or more, not {float(ratio)}"
                )
            lopsided = partial(_lopsided, *ratio.limit_denominator().as_integer_ratio())
            criteria.append(Criterion("max_length_ratio", lopsided))
        if predicate is not None:
            if not callable(predicate):
                raise TypeError(f"predicate must be callable, not {predicate!r}")
            name = getattr(predicate, "__name__", "predicate")
            criteria.append(Criterion(f"filter {name}", keeps=predicate))
        super().__init__(reduce(filtered, criteria, as_corpus(dataset)))


def _beyond(test: np.ufunc, bound: Bound, lengths: Lengths) -> np.ndarray | None:
    """Return a mask of the rows for which ``test(length, bound)`` is true."""
    bounds = bound if isinstance(bound, Mapping) else dict.fromkeys(lengths, bound)
    if len(lengths) == len(bounds) == 1:
        bounds = dict(zip(lengths, bounds.values(), strict=True))
    for field in bounds:
        if field not in lengths:
            raise ValueError(
                f"there is a length bound for {field!r}, but the fields are "
                f"{', '.join(lengths)}"
            )
    marks = [test(lengths[field], value) for field, value in bounds.items()]
    return reduce(np.logical_or, marks) if marks else None


def _lopsided(top: int, bottom: int, lengths: Lengths) -> np.ndarray:
    """Return a mask of the rows whose ratio of lengths is over ``top / bottom``."""
    if len(lengths) < 2:
        raise ValueError("max_length_ratio needs rows of two fields, such as pairs")
    shortest = reduce(np.minimum, lengths.values())
    return longest(lengths) * np.int64(bottom) > shortest * np.int64(top)
