"""A task's dataset for one split."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.mix.record import members
from fairseq_ext.recipe.building.file_lines import MixLines
from fairseq_ext.resume.describing import data_hash
from fairseq_ext.samples.rows import Samples


class Split(Composed):
    """Adds ``corpus`` to every batch, and remembers what the rows were made from.

    Attributes:
        stock: The stock loader's dataset, if the split is nothing more. Attributes
            that a split lacks are looked up on it.
        is_as_stock: Whether its rows and lengths are those of the stock task.

    With ``lines``, a batch's ``id`` has each row's line in place of its index.
    """

    _labels_any_batch = True

    def __init__(
        self,
        inner: DatasetView,
        name: str,
        settings: dict[str, str],
        *,
        stock: Any = None,
        lines: MixLines | None = None,
    ) -> None:
        super().__init__(as_corpus(inner))
        self.name, self.stock = name, stock
        self.split_settings = settings | {
            f"the data of {name}": data_hash(corpus)
            for name, corpus in members(inner).items()
        }
        self.is_as_stock, self.is_from_recipe = stock is not None, stock is None
        self._lines = None if inner.traits.own_ids else lines

    def __getattr__(self, name: str) -> Any:
        stock = self.__dict__.get("stock")
        if stock is None or name.startswith("_"):
            raise AttributeError(f"a recipe's dataset has no attribute {name!r}")
        return getattr(stock, name)

    def batch(
        self,
        samples: Samples,
        indices: np.ndarray | None,
        epoch: int,
        **extra_args: Any,
    ) -> Any:
        batch = super().batch(samples, indices, epoch, **extra_args)
        if self._lines is not None and isinstance(batch, dict) and "id" in batch:
            # fairseq-generate prints the id as the sentence's number in the files.
            batch["id"] = torch.from_numpy(self._lines.of(batch["id"].numpy(), epoch))
        return batch
