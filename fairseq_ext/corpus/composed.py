"""The base of the public classes, each of which is the record that it constructs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fairseq_ext.core.lengths import MaxPositions
from fairseq_ext.corpus.length_limit import LengthLimit
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.traits import MixKind


class Composed(Corpus):
    """A record with an epoch and a class of its own, as users and fairseq hold it.

    fairseq's own iterator needs a length limit applied in place. That changes this
    object alone, since other datasets are made from its ``own_record``.
    """

    def __init__(self, record: Corpus) -> None:
        self._unlimited = record
        self._become(record)
        self.shuffle = record.shuffle

    def _become(self, record: Corpus) -> None:
        self.forget_derived()
        super().__init__(record.source, record.rows, record.steps, record.unread)
        self._record = record

    @property
    def own_record(self) -> Corpus:  # type: ignore[override]
        if self.shuffle != self._record.shuffle:  # A user has set it.
            self._record = self._record.fresh_copy()
            self._record.shuffle = self.shuffle
        return self._record

    def with_record(self, record: Corpus) -> Composed:
        other = self.fresh_copy()
        other._become(record)
        return other

    def filter_indices_by_size(
        self, indices: Iterable[int], max_sizes: MaxPositions
    ) -> tuple[np.ndarray, list[int]]:
        """Drop long rows. A weighted mix draws its whole epoch again, without them."""
        rows, kept_of = self._checked(indices), super().filter_indices_by_size
        if self.traits.unsized or len(rows) != len(self) or self.has_own_rows:
            return kept_of(rows, max_sizes)
        is_weighted = self.mix_kind == MixKind.WEIGHTS
        rejected = kept_of(rows, max_sizes)[1] if is_weighted else []
        # Also if this epoch drew no long row, since a later epoch may.
        if (limit := LengthLimit(max_sizes)) != vars(self).get("_limit"):
            self._limit, record = limit, limit.applied_to(self._unlimited, is_weighted)
            if record is not self._record:
                self._become(record)
                self.enter_epoch(self.epoch)
                rows = self.ordered_indices() if is_weighted else rows
        kept, too_long = kept_of(rows, max_sizes)
        return kept, rejected or too_long
