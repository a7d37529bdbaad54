"""Walks over a tree of datasets: finding its mixes, and wrapping its corpora.

A filter, the length limit or a map that changes lengths is applied to each corpus,
below the mixing, so that the shares hold for the rows that are really trained on.
"""

import enum
import itertools
from collections.abc import Callable

from fairseq_ext.corpus.routed import RowWise, Wrapper
from fairseq_ext.corpus.view import DatasetView


class MixKind(enum.IntEnum):
    """How a dataset draws its epochs. Nested mixes have the highest kind among them."""

    #: Whole passes over every corpus, or no mix at all.
    PASSES = 0
    #: Ratios, of which some are fractions.
    RATIOS = 1
    WEIGHTS = 2


def mix_kind(view: DatasetView) -> MixKind:
    """Return the kind of the mixes in ``view`` that ``push`` can get below."""
    if (tree := view.quota_tree) is not None:
        if tree.has_weights:
            return MixKind.WEIGHTS
        return MixKind.PASSES if tree.is_plain else MixKind.RATIOS
    if not isinstance(view, Wrapper):
        return MixKind.PASSES
    if view.commutes is False and not isinstance(view, RowWise):
        return MixKind.PASSES
    kind = max(map(mix_kind, view.children))
    if kind == MixKind.PASSES or view.commutes or isinstance(view, RowWise):
        return kind
    # A wrapper that picks rows by index would pick other rows from a filtered child.
    picks_rows = any(len(rows) for rows in view.left_out(1))
    return MixKind.PASSES if picks_rows else kind


def _commutes(view: Wrapper) -> bool:
    """Say whether a filter may be applied to the children of ``view`` instead."""
    if view.commutes is None:
        return mix_kind(view) != MixKind.PASSES
    return view.commutes


def rebuilt(view: Wrapper, change: Callable[[DatasetView], DatasetView]) -> DatasetView:
    """Return ``view`` around ``change`` of each child, or itself if none changes."""
    children = [change(child) for child in view.children]
    is_same = all(a is b for a, b in zip(children, view.children, strict=True))
    return view if is_same else view.with_children(children)


def push(view: DatasetView, wrap: Callable[[DatasetView], DatasetView]) -> DatasetView:
    """Apply ``wrap`` to each corpus, below any mixing or shuffling."""
    if not isinstance(view, Wrapper) or not _commutes(view):
        return wrap(view)
    if not isinstance(view, RowWise):
        return rebuilt(view, lambda child: push(child, wrap))
    if type(view).rewrite is RowWise.rewrite:
        return push(view.inner, wrap)
    # `wrap` must see the rewritten rows, so this wrapper moves below the mixing too.
    numbers = itertools.count()
    moved: dict[DatasetView, DatasetView] = {view.inner: view}

    def rewrap(corpus: DatasetView) -> DatasetView:
        # A corpus that is listed many times stays one object, so that it is scanned
        # once. The exception is a wrapper that adds noise: each listing gets its own.
        needs_own = view.own_traits.samples_vary and corpus is not view.inner
        if corpus not in moved or needs_own:
            moved[corpus] = view.on_corpus(corpus, next(numbers))
        return wrap(moved[corpus])

    return push(view.inner, rewrap)
