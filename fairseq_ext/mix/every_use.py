"""What the plans of a steered mix index, so that workers need not know the round."""

from __future__ import annotations

from typing import Any

import numpy as np

from fairseq_ext.corpus.routed import Parts, SameRows, UsedParts
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.rows import Samples


class EveryUse(SameRows):
    """One pass over each corpus of a mix. Higher indices are later uses of its rows."""

    keeps_indices = False

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        return [(0, indices % len(self))], None

    def parts_of_uses(self, indices: np.ndarray, uses: Uses) -> UsedParts:
        later, rows = np.divmod(indices, len(self))
        return [
            (0, rows, Uses(uses.epoch, *np.divmod(later, self.variant_count)))
        ], None

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        [(_, rows, own)], _ = self.parts_of_uses(indices, uses)
        return self.inner.fetch_uses(rows, own)

    def batch(
        self, samples: Samples, indices: np.ndarray | None, epoch: int, **options: Any
    ) -> Any:
        rows = None if indices is None else indices % len(self)
        return self.inner.batch(samples, rows, epoch, **options)


def indices_of_uses(view: DatasetView, rows: np.ndarray, uses: Uses) -> np.ndarray:
    """Return the indices at which ``EveryUse(view)`` has these uses of its rows."""
    return rows + (uses.repeats * view.variant_count + uses.ahead) * len(view)
