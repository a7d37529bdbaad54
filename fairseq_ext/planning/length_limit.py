"""The length limit of a planner. It gives a view, and changes no dataset."""

from __future__ import annotations

from typing import cast

from fairseq_ext.core.lengths import evenly
from fairseq_ext.corpus.length_limit import LENGTH_LIMIT, LengthLimit
from fairseq_ext.corpus.record import Corpus, record_of
from fairseq_ext.corpus.traits import MixKind
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.mix.record import members

# Shares are promised to within half a percentage point.
_MOST_CROSSING = 0.005
_CHECKED_ROWS = 4096


def within_limit(
    dataset: DatasetView, limit: LengthLimit, skips_long_rows: bool
) -> DatasetView:
    """Return a dataset that joins no rows past the limit.

    If long rows are skipped, it is also mixed without them, so that its shares hold.
    """
    if dataset.has_own_rows:
        return dataset
    record = record_of(dataset)
    limited = limit.applied_to(record, skips_long_rows)
    if limited is record:
        return dataset
    holder = record if dataset.own_record is None else cast(Corpus, dataset)
    return holder.with_record(limited)


def check_lengths_are_bounded(
    dataset: DatasetView, limit: LengthLimit, epoch: int
) -> None:
    """Refuse a weighted mix whose shares a user's code breaks by lengthening rows.

    ``dataset`` is within the limit as far as its rows' greatest lengths are known. For
    lengths that are measured, those of epoch 1 stand in. Rows that are longer in
    another epoch are dropped after the quotas have been set.
    """
    if dataset.mix_kind != MixKind.WEIGHTS:
        return
    for name, corpus in members(dataset).items():
        traits = corpus.traits
        if not (traits.runs_user_code and traits.lengths_vary) or traits.rows_vary:
            continue
        # If the limit is in play, look ahead, so as to fail before training starts.
        is_limited = any(c.reason == LENGTH_LIMIT for c in record_of(corpus).rows)
        checked = 2 if epoch == 1 and is_limited else epoch
        rows = evenly(len(corpus), _CHECKED_ROWS)
        marks = limit.of(corpus).marks
        over = marks(corpus.lengths(rows, checked)) if len(rows) else None
        if over is not None and over.mean() > _MOST_CROSSING:
            raise ValueError(
                f"corpus {name!r} would miss its share of the mix: {over.mean():.1%} "
                f"of its rows are within the length limit in epoch 1, but over it in "
                f"epoch {checked}. Its lengths need a bound that holds in every epoch. "
                "Make its map keep rows within the limit, or add a `truncate` map "
                "after it; or raise --max-tokens and the model's max positions"
            )
