"""Running a stock loader, which makes blocks and adds noise, on a recipe's lines."""

from __future__ import annotations

import copy
import os
from typing import Any

import numpy as np

from fairseq_ext.cache.token_files import copy_of_rows
from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.contract import Drop
from fairseq_ext.corpus.foreign.adapter import Adapter
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.samples.rows import as_rows, token_column
from fairseq_ext.tasks import run
from fairseq_ext.tasks.schema import TaskSchema


class _FromLines(Adapter):
    """A stock dataset, with the drops and the checksum of its source's lines."""

    def __init__(self, dataset: Any, seed: int, lines: DatasetView) -> None:
        super().__init__(dataset, seed)
        self._drops, self._checksum = lines.drops(1), lines.checksum(1)

    def drops(self, epoch: int) -> list[Drop]:
        return self._drops

    def checksum(self, epoch: int) -> str:
        return self._checksum


class StockLinesSchema(TaskSchema):
    """For tasks whose loader reads one ``.bin`` file: masked LM and denoising."""

    fields = ("source",)
    kinds = ("binarized", "text", "records", "synthetic", "task", "python")

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        if corpus.is_finished:
            return corpus.rows
        if corpus.rows.varies_by_epoch:
            raise ValueError(
                "this task makes its own noise, from lines that stay the same. Remove "
                "the word maps, `sampling` or `epoch_size`"
            )
        folder, name = os.path.split(self._prefix(corpus.rows))
        task, options = self.task, self.cfg
        listed = options.shorten_data_split_list
        # To the loader, the file's name is the split, so the list must name the file.
        shortened = name if split in listed.split(",") else listed and "no split"
        stock = copy.copy(task)
        with run.changed(options, data=folder, shorten_data_split_list=shortened):
            self.stock_class.load_dataset(stock, name)
        seed = key_of(self.settings.seed, corpus.node.name)
        return self.from_stock(_FromLines(stock.datasets[name], seed, corpus.rows))

    def _prefix(self, lines: DatasetView) -> str:
        """Return the prefix of a ``.bin`` file with these lines, cached if need be."""
        match (lines.token_files() or {}).get("source"):
            case TokenFiles(files=[file]) if os.pathsep not in file.prefix:
                return str(file.prefix)

        def read(rows: np.ndarray) -> Ragged:
            return token_column(as_rows(lines.fetch(rows, 1)), "source")

        return copy_of_rows(read, len(lines), len(self.dictionary("source")))
