"""``ext_denoising``"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from fairseq.tasks.denoising import DenoisingTask

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.rows import Samples
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.stock_data import folder_dictionary
from fairseq_ext.tasks.text.stock_lines import StockLinesSchema


class _TrueLengths(SameRows):
    """A stock denoising dataset with the lengths that its samples really have.

    Stock's sizes count each line's ``</s>``, though it is stripped, and leave out the
    tokens that the noise inserts.
    """

    def __init__(self, inner: Any, options: Any) -> None:
        super().__init__(inner)
        blocks = inner.dataset.dataset.dataset.dataset  # The TokenBlockDataset.
        first, skipped, last = blocks.block_to_dataset_index.astype(np.int64).T
        lines = blocks.dataset
        limit = getattr(lines, "truncation_length", math.inf)
        whole = lines.dataset if limit < math.inf else lines
        offsets = offsets_of(np.minimum(whole.sizes - 1, limit).astype(np.int64))
        held = np.maximum(offsets[last + 1] - offsets[first] - skipped, 0)
        self._targets = StoredArray(np.minimum(blocks.sizes, held).astype(np.int32) + 2)
        # A span of length 0 inserts a mask. Room is left for several times the usual
        # number of those.
        spans = options.mask_length == "span-poisson"
        self._growth = (
            options.mask * math.exp(-options.poisson_lambda) * spans,
            options.insert,
        )

    def _sources(self, targets: np.ndarray) -> np.ndarray:
        for share in self._growth:
            targets = targets + np.ceil(targets * share).astype(np.int64)
        return targets

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        return self.max_lengths(indices)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        targets = self._targets.array.take(indices)
        return {"source": self._sources(targets), "target": targets}

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        samples = self.inner.fetch_uses(indices, uses)
        for sample, room in zip(
            samples, self.max_lengths(indices)["source"], strict=True
        ):
            source = sample["source"]
            if len(source) > room:  # Rare. It looks like one more deletion.
                sample["source"] = torch.cat([source[: room - 1], source[-1:]])
        return samples


class DenoisingSchema(StockLinesSchema):
    def from_stock(self, rows: DatasetView) -> DatasetView:
        return _TrueLengths(rows, self.cfg)


class Denoising(RecipeTask, DenoisingTask):
    ext_schema_class = DenoisingSchema

    @classmethod
    def ext_construct(cls, cfg: Any, **kwargs: Any) -> Any:
        cfg.shuffle_instance = getattr(cfg, "shuffle_instance", False)
        return cls(cfg, folder_dictionary(cfg))


register_recipe_task("ext_denoising", Denoising)
