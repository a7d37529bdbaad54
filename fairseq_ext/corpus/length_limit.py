"""fairseq's limits on the length of a row, applied to a corpus or a mix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.lengths import Lengths, MaxPositions, too_long
from fairseq_ext.corpus.filtering import Criterion, filtered
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.traits import MixKind

LENGTH_LIMIT = "length limit"


class LengthLimit(NamedTuple):
    """fairseq's ``max_positions``, and the longest row that fits in a batch."""

    max_positions: MaxPositions
    longest_row: int | None = None

    def marks(self, lengths: Lengths) -> np.ndarray | None:
        return too_long(lengths, *self)

    def applied_to(self, dataset: Corpus, drops_rows: bool) -> Corpus:
        """Return a record that joins no rows past the limit.

        With ``drops_rows`` it is also mixed without the long rows, so that its shares
        hold. Whole passes keep their indices, and the reader leaves out long rows.
        """
        if self == (None, None):
            return dataset
        if drops_rows and dataset.mix_kind != MixKind.PASSES:
            shown = self.max_positions or self.longest_row
            with errors_from(f"within the length limit of {shown}"):
                criterion = Criterion(LENGTH_LIMIT, self.marks)
                refill = dataset.mix_kind == MixKind.WEIGHTS
                dataset = filtered(dataset, criterion, refill)
        return dataset.restricting_joins(None, self.marks)
