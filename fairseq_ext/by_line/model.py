"""A loaded model, and the batches that it is given."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from fairseq import utils

from fairseq_ext.core.lengths import Lengths, too_long
from fairseq_ext.corpus.batching import batch_bounds
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.samples.rows import Samples, with_ids
from fairseq_ext.tasks.mixin import RecipeTask

_DEFAULT_TOKENS = 4096


class LoadedModels:
    """An ensemble on its device, with its task.

    Args:
        cfg: The command's settings.
        saved: The checkpoint's settings, whose batch size is the default.
    """

    def __init__(
        self, task: RecipeTask, models: Sequence[Any], cfg: Any, saved: Any
    ) -> None:
        self.task, self.schema, self.models = task, task.ext_schema, models
        self.cfg, self.saved = cfg, saved
        self._uses_gpu = torch.cuda.is_available() and not cfg.common.cpu
        if self._uses_gpu:
            torch.cuda.set_device(cfg.distributed_training.device_id)
        for model in models:
            self.place(model)
        limits = (model.max_positions() for model in models)
        self.max_positions = utils.resolve_max_positions(task.max_positions(), *limits)
        if isinstance(self.max_positions, int):
            self.max_positions += self.schema.extra_positions
        given = (
            (own.dataset.max_tokens, own.dataset.batch_size) for own in (cfg, saved)
        )
        self._budget = next(filter(any, given), (_DEFAULT_TOKENS, None))

    def place(self, model: Any) -> None:
        model.eval()
        if self.cfg.common.fp16:
            model.half()
        if self._uses_gpu:
            model.cuda()

    def collated(
        self, rows: DatasetView, corpus: RecipeCorpus, split: str
    ) -> DatasetView:
        """Give finished rows the collater that they have in training."""
        collator = self.schema.collator(split)
        keeps_own = corpus.is_finished and not self.schema.collates_stock_rows
        return rows if collator is None or keeps_own else rows.collate(collator)

    def fitting(self, lengths: Lengths) -> np.ndarray:
        """Return the rows that are within the model's length limit."""
        rows = np.arange(len(next(iter(lengths.values()))))
        is_long = too_long(lengths, self.max_positions)
        return rows if is_long is None else rows[~is_long]

    def batches(self, rows: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Group rows by their lengths. A row over --max-tokens is a batch by itself."""
        max_tokens, max_rows = self._budget
        order = lengths.argsort(kind="stable")
        bounds = batch_bounds(
            lengths[order].clip(1, max_tokens), max_tokens, max_rows, 1
        )
        return (rows[order[start:stop]] for start, stop in itertools.pairwise(bounds))

    def batch(self, dataset: DatasetView, samples: Samples, ids: np.ndarray) -> Any:
        """Collate samples on the device. ``id`` tells how the collater ordered them."""
        batch = dataset.collater(with_ids(samples, ids, add=True))
        if self.cfg.common.fp16:
            batch = utils.apply_to_sample(_halved, batch)
        return utils.move_to_cuda(batch) if self._uses_gpu else batch


def _halved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.dtype == torch.float32 else tensor
