"""The batches of fairseq's denoising task."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.collators.columns import ids_of, long_tensor
from fairseq_ext.collators.translation import TranslationCollator
from fairseq_ext.samples.joint import Cuts
from fairseq_ext.samples.rows import Rows, token_column


class DenoisingCollator(TranslationCollator):
    """Collates ``source`` and ``target`` as ``DenoisingDataset`` does."""

    def __init__(self, dictionary: Dictionary) -> None:
        super().__init__(dictionary, left_pad_source=False, start_with_last=True)

    @property
    def layout(self) -> dict[str, Any]:
        # Named as stock's, since either can collate the other's samples.
        return {"collator": "DenoisingDataset.collater"}

    def joint(
        self, rows: Rows, cuts: Cuts, pad_to_length: Mapping[str, int] | None = None
    ) -> dict[str, Any]:
        numbered = rows.replace("id", np.arange(len(rows)))
        batch = super().joint(numbered, cuts, pad_to_length)
        order = batch["id"].numpy()
        return {
            **batch,
            "id": long_tensor(ids_of(rows)[order]),
            "sort_order": long_tensor(order - cuts.starts.repeat(cuts.sizes)),
            # Stock gives the length of the first source here. Its criteria count rows.
            "nsentences": token_column(rows, "source").lengths[cuts.starts].tolist(),
        }
