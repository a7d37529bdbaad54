"""Moving a filter or a map below the mixing, so that shares are of what comes out."""

import itertools
from collections.abc import Callable

from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import RowWise, Wrapper


def _commutes(view: Wrapper) -> bool:
    if view.commutes is not None:
        return view.commutes
    # One that picks rows would pick others from a filtered child, so it stays put.
    has_shares = any(mixing(child) != "passes" for child in view.children)
    return has_shares and not any(map(len, view.left_out(1)))


def mixing(view: DatasetView) -> str:
    """Return ``weights``, ``ratios``, or ``passes``: whole ones, or no mix in reach."""
    if tree := getattr(view, "quota_tree", None):
        return (
            "weights" if tree.has_weights else "passes" if tree.is_plain else "ratios"
        )
    if isinstance(view, RowWise) or (isinstance(view, Wrapper) and _commutes(view)):
        return max(map(mixing, view.children))  # By the alphabet, weights win.
    return "passes"


def rebuilt(view: Wrapper, change: Callable[[DatasetView], DatasetView]) -> DatasetView:
    """Return a wrapper with each child changed: itself, if none is."""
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
    # `wrap` must see the rows as this wrapper leaves them, so that moves down too.
    numbers = itertools.count()
    moved: dict[DatasetView, DatasetView] = {view.inner: view}

    def rewrap(corpus: DatasetView) -> DatasetView:
        # A corpus listed many times stays one object, which is scanned once, unless
        # each needs noise of its own.
        needs_own = view.own_traits.samples_vary and corpus is not view.inner
        if corpus not in moved or needs_own:
            moved[corpus] = view.on_corpus(corpus, next(numbers))
        return wrap(moved[corpus])

    return push(view.inner, rewrap)
