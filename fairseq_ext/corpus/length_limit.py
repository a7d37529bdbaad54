"""fairseq's limits on the length of a row, applied to a corpus or a mix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.lengths import Lengths, MaxPositions, too_long
from fairseq_ext.corpus.filtering import Criterion, filtered
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.traits import MixKind
from fairseq_ext.corpus.view import DatasetView

LENGTH_LIMIT = "length limit"


class LengthLimit(NamedTuple):
    """fairseq's ``max_positions``, and the longest row that fits in a batch."""

    max_positions: MaxPositions
    longest_row: int | None = None

    def marks(self, lengths: Lengths) -> np.ndarray | None:
        return too_long(lengths, *self)

    def of(self, corpus: DatasetView) -> LengthLimit:
        """Return the limit for rows that may have a ``max_tokens`` of their own."""
        if not any(corpus.budgets):
            return self
        each = [budget or self.longest_row for budget in corpus.budgets]
        return self._replace(longest_row=max(filter(None, each)) if all(each) else None)

    def applied_to(self, dataset: Corpus, drops_rows: bool) -> Corpus:
        """Return a record that joins no rows past the limit.

        With ``drops_rows`` it is also mixed without the long rows, so that its shares
        hold. Whole passes keep their indices, and the reader leaves out long rows.
        """
        kind = dataset.mix_kind if drops_rows else MixKind.PASSES
        if any(dataset.budgets):
            return dataset.each_corpus(lambda own: self.of(own)._applied_to(own, kind))
        return dataset if self == (None, None) else self._applied_to(dataset, kind)

    def _applied_to(self, dataset: Corpus, kind: MixKind) -> Corpus:
        if kind != MixKind.PASSES:
            shown = self.max_positions or self.longest_row
            with errors_from(f"within the length limit of {shown}"):
                criterion = Criterion(LENGTH_LIMIT, self.marks)
                dataset = filtered(dataset, criterion, refill=kind == MixKind.WEIGHTS)
        return dataset.restricting_joins(None, self.marks)
