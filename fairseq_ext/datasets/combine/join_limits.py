"""Telling the joins within a dataset what is done to its rows afterwards.

Unlike other maps, a join reads rows besides the one that was asked for. So whatever
stands above it must say which rows it removes (``joining_only_kept``) and how long a
row may be (``limit_joins``). These functions keep every index, and return a dataset
that holds no join as it is.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from fairseq_ext.core.lengths import Lengths, blocks
from fairseq_ext.corpus.routed import Wrapper
from fairseq_ext.corpus.steps import Transform, Transformed
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.walks import rebuilt
from fairseq_ext.transforms.join import Joined, LengthTest


def _holds_join(view: DatasetView) -> bool:
    if not view.traits.lengths_vary:
        return False
    return any(isinstance(part, Joined) for part in view.descendants())


def _passes_rows_on(view: Wrapper) -> bool:
    """Say whether each row is one child's row. A zip's fields must join alike."""
    return len(view.children) == 1 or bool(view.names)


def unjoined(view: DatasetView) -> DatasetView:
    """Return the same rows with no joins, for a filter to judge each on its own."""
    if not (isinstance(view, Wrapper) and _holds_join(view) and _passes_rows_on(view)):
        return view
    return unjoined(view.inner) if isinstance(view, Joined) else rebuilt(view, unjoined)


def limit_joins(view: DatasetView, test: LengthTest) -> DatasetView:
    """Return the same rows, with no join so long that ``test`` marks it in ``view``."""
    if not (isinstance(view, Wrapper) and _holds_join(view) and _passes_rows_on(view)):
        return view
    if isinstance(view, Joined):
        view = view.limited(test)
    elif isinstance(view, Transformed):
        test = functools.partial(_after_map, view.transform, test)
    # A corpus that is listed many times stays one object.
    return rebuilt(view, functools.cache(lambda child: limit_joins(child, test)))


def _after_map(
    transform: Transform, test: LengthTest, lengths: Lengths
) -> np.ndarray | None:
    return test(transform.max_lengths(lengths))


def joining_only_kept(selection: Wrapper) -> DatasetView:
    """Return the child of a slice or filter, joining no row that it leaves out."""
    child = selection.inner
    if not _holds_join(child) or child.traits.rows_vary:
        return child
    [is_kept] = _reached(selection, np.ones(len(selection), bool))
    return _keeping(child, is_kept)


def _reached(view: Wrapper, is_kept: np.ndarray) -> list[np.ndarray]:
    """Mark, in each child, the rows that the marked rows of ``view`` come from."""
    marks = [np.zeros(len(child), bool) for child in view.children]
    for indices in blocks(0, len(view)):
        for number, rows in view.needs(indices[is_kept[indices]], 1):
            marks[number][rows] = True
    return marks


def _keeping(view: DatasetView, is_kept: np.ndarray) -> DatasetView:
    if not (isinstance(view, Wrapper) and _holds_join(view)):
        return view
    if isinstance(view, Joined):
        return view.keeping(is_kept).with_children([_keeping(view.inner, is_kept)])
    marks = _reached(view, is_kept)
    pairs = zip(view.children, marks, strict=True)
    return view.with_children(list(itertools.starmap(_keeping, pairs)))
