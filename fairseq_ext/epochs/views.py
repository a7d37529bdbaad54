"""The views of a dataset that an iterator plans from. None changes the dataset."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.lengths import MaxPositions, too_long
from fairseq_ext.corpus.filtering import LENGTH_LIMIT
from fairseq_ext.corpus.routed import RowWise
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.combine.join_limits import limit_joins
from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.walks import MixKind, mix_kind
from fairseq_ext.mix.record import Mix

# Shares are promised to within half a percentage point.
_MOST_CROSSING = 0.005
_CHECKED_ROWS = 4096


class LengthLimit(NamedTuple):
    """fairseq's ``max_positions``, and the longest row that fits in a batch."""

    max_positions: MaxPositions
    longest_row: int | None


def top_mix(dataset: DatasetView) -> Mix | None:
    """Return the mix whose indices are the dataset's own, if there is one."""
    while isinstance(dataset, RowWise):
        dataset = dataset.inner
    return dataset if isinstance(dataset, Mix) else None


def with_top_mix(dataset: DatasetView, mix: Mix) -> DatasetView:
    """Return a copy of the dataset's outer wrappers, around another mix."""
    if isinstance(dataset, RowWise):
        return dataset.with_children([with_top_mix(dataset.inner, mix)])
    return mix


def members(dataset: DatasetView) -> dict[str, DatasetView]:
    """Return the datasets that get a quota, by name.

    These are the corpora, except that a slice or shuffle of a mix counts as one member.
    A saved position has a checksum and a cursor for each member.
    """
    mix = top_mix(dataset)
    if mix is None:
        return {"data": dataset}
    return dict(zip(mix.names, mix.children, strict=True))


def within_limit(
    dataset: DatasetView, limit: LengthLimit, skips_long_rows: bool
) -> DatasetView:
    """Return a dataset that joins no rows past the limit.

    If long rows are skipped, it is also mixed without them, so that its shares hold.
    """
    if skips_long_rows and isinstance(dataset, Facade):
        dataset = dataset.within_limits(*limit)
    if limit == (None, None):
        return dataset
    test = partial(too_long, max_positions=limit[0], max_tokens=limit[1])
    return limit_joins(dataset, test)


def check_lengths_are_bounded(
    dataset: DatasetView, limit: LengthLimit, epoch: int
) -> None:
    """Refuse a weighted mix whose shares a user's code breaks by lengthening rows.

    ``dataset`` is within the limit as far as its rows' greatest lengths are known. For
    lengths that are measured, those of epoch 1 stand in. Rows that are longer in
    another epoch are dropped after the quotas have been set.
    """
    if mix_kind(dataset) != MixKind.WEIGHTS:
        return
    for name, corpus in members(dataset).items():
        traits = corpus.traits
        if not (traits.runs_user_code and traits.lengths_vary) or traits.rows_vary:
            continue
        # If the limit is in play, look ahead, so as to fail before training starts.
        checked = 2 if epoch == 1 and corpus.drop_reason == LENGTH_LIMIT else epoch
        count = min(len(corpus), _CHECKED_ROWS)
        rows = np.linspace(0, len(corpus) - 1, count, dtype=np.int64)
        over = too_long(corpus.lengths(rows, checked), *limit) if count else None
        if over is not None and over.mean() > _MOST_CROSSING:
            raise ValueError(
                f"corpus {name!r} would miss its share of the mix: {over.mean():.1%} "
                f"of its rows are within the length limit in epoch 1, but over it in "
                f"epoch {checked}. Its lengths need a bound that holds in every epoch. "
                "Make its map keep rows within the limit, or add a `truncate` map "
                "after it; or raise --max-tokens and the model's max positions"
            )
