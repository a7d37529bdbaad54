"""Loading a split: from the recipe, or from the data folder as stock fairseq does."""

from __future__ import annotations

import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.data import Dictionary

from fairseq_ext.core.indexed import is_indexed
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.datasets.foreign.layouts import first_difference
from fairseq_ext.datasets.mixing.concat import ConcatDataset
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.split import Split
from fairseq_ext.readers.dictionary import load_dictionary
from fairseq_ext.recipe.build import Builder
from fairseq_ext.recipe.nodes import Node, Pair, Recipe, split_kind
from fairseq_ext.recipe.parse import load_recipe
from fairseq_ext.recipe.preprocessed import find_prefix
from fairseq_ext.recipe.schema import Corpus, Schema, dictionaries_of
from fairseq_ext.tasks import run
from fairseq_ext.tasks.stock_data import has_own_batches, with_install_hint

logger = logging.getLogger(__name__)


def folder_dictionary(cfg: Any) -> Dictionary:
    """Read the data folder's ``dict.txt`` with our reader, not fairseq's."""
    return load_dictionary(Path(utils.split_paths(cfg.data)[0]) / "dict.txt")


class RecipeLoading:
    """The loading half of :class:`~.mixin.RecipeTask`."""

    schema_class: type[Schema] = Schema
    datasets: dict[str, Any]

    @classmethod
    def stock_class(cls) -> Any:
        return next(base for base in cls.__mro__ if not issubclass(base, RecipeLoading))

    @property
    def options(self) -> Any:
        cfg = getattr(self, "cfg", None)
        return self.args if cfg is None else cfg  # type: ignore[attr-defined]

    @property
    def data_folder(self) -> str:
        return str(utils.split_paths(self.options.data)[0])

    @cached_property
    def recipe(self) -> Recipe | None:
        path = getattr(self.options, "recipe", None)
        return load_recipe(path) if path else None

    @cached_property
    def schema(self) -> Any:
        return self.schema_class(self)

    def builder(self, split: str, *, maps: bool = True) -> Builder:
        return Builder(
            self.schema,
            split,
            run.setting(self.options, "common", "seed", 1),
            maps=maps,
        )

    def unmapped_corpora(self, split: str) -> list[Corpus]:
        """Return a split's corpora as they are before maps, tags and cutting."""
        kind = "binarized" if self.reads_binarized(split) else "task"
        options = {kind: Path(self.data_folder), "split": split}
        node = self.node_of(split) or Node(split, kind, self.data_folder, options)
        return self.builder(split, maps=False).corpora(node)

    def reads_binarized(self, split: str) -> bool:
        """Say whether the data folder has a split that ``binarized`` can read."""
        folder, pair = Path(self.data_folder), self.schema.pair
        sides = [
            find_prefix(folder, split, pair, side)
            for side in range(len(self.schema.fields))
        ]
        return "binarized" in self.schema.kinds and all(
            is_indexed(prefix) if prefix else side and split == "test"
            for side, prefix in enumerate(sides)
        )

    def node_of(self, split: str, combine: bool = False) -> Node | None:
        """Return the recipe's node for a split; None leaves it to the data folder."""
        splits = self.recipe.splits if self.recipe else {}
        names = [split] if split in splits else []
        if split == "valid" and combine:
            names = [name for name in splits if split_kind(name) == "valid"]
        elif split == "valid" and not names:
            # fairseq-validate asks for "valid" by default, whatever training used.
            used = run.setting(self.options, "dataset", "valid_subset", split)
            if split not in used.split(","):
                names = [name for name in used.split(",") if name in splits]
        if len(names) < 2:
            return splits[names[0]] if names else None
        logger.info("`valid` is %s together", ", ".join(names))
        return Node(
            split, "corpora", splits[names[0]].where, {}, {n: splits[n] for n in names}
        )

    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> Any:
        node = self.node_of(split, combine)
        if node is None:
            dataset = self.load_stock_split(
                split, epoch=epoch, combine=combine, **kwargs
            )
        else:
            for flag in self.flags_refused(split):
                raise ValueError(
                    f"{flag} cannot be honoured for the recipe's split {split!r}. "
                    "Remove it, or take that split out of the recipe"
                )
            dataset = self.build_split(split, node, decodes="task_cfg" in kwargs)
        self.datasets[split] = dataset
        return dataset

    def build_split(self, split: str, node: Node, *, decodes: bool) -> Split:
        if self.recipe and self.recipe.language_tags and self.schema.pair is None:
            raise ValueError(
                f"{self.recipe.path}: `language_tags` is for translation. Remove it"
            )
        with with_install_hint():
            rows = self.builder(split).build(node)
        settings = node.describe()
        if self.recipe and self.recipe.language_tags:
            settings["`language_tags`"] = str(self.recipe.language_tags)
        dataset = Split(rows, split, settings, keeps_line_numbers=decodes)
        if split == "test":  # As in fairseq's translation task.
            dataset.shuffle = False
        return dataset

    def flags_refused(self, split: str) -> list[str]:
        impl = run.setting(self.options, "dataset", "dataset_impl", "mmap")
        flags = {
            f"--dataset-impl {impl}": str(impl) != "mmap",
            "a list of data folders": os.pathsep
            in (getattr(self.options, "data", "") or ""),
            **self.schema.refused_flags(split),
        }
        return [flag for flag, is_given in flags.items() if is_given]

    def run_stock_loader(self, split: str, **kwargs: Any) -> None:
        super().load_dataset(split, **kwargs)  # type: ignore[misc]

    def load_stock_split(self, split: str, **kwargs: Any) -> Any:
        """Load a split from the data folder with the stock loader."""
        try:
            self.run_stock_loader(split, **kwargs)
        except FileNotFoundError as error:
            if self.recipe is None:
                raise
            is_off = run.setting(self.options, "dataset", "disable_validation")
            if is_off and split == "valid" and "task_cfg" not in kwargs:
                return None  # fairseq 0.12.2 loads it even so, and never reads it.
            raise FileNotFoundError(
                f"{error}. The recipe has no split {split!r}; it has "
                f"{', '.join(self.recipe.splits)}"
            ) from None
        stock = self.datasets[split]
        view = as_view(stock, seed=run.setting(self.options, "common", "seed", 1))
        rows = self.finish_stock_rows(view, split)
        if rows is view and has_own_batches(stock):
            return stock
        if self.recipe and self.recipe.language_tags:
            stock = None  # Its rows lack the tags.
        return Split(ConcatDataset({split: rows}), split, {}, stock=stock)

    def finish_stock_rows(self, rows: DatasetView, split: str) -> DatasetView:
        return self.schema.from_stock(rows)

    def stock_task(self) -> Any:
        """Set up the stock task, with the settings as they are now."""
        return self.stock_class().setup_task(self.options)

    def load_folder(self, folder: Path, split: str, pair: Pair | None) -> Any:
        """Run the stock task on another folder, and return its dataset."""
        if not folder.is_dir():
            raise FileNotFoundError(
                f"the folder {folder} does not exist. Paths are relative to the recipe"
            )
        languages = dict(zip(("source_lang", "target_lang"), pair or (), strict=False))
        with run.changed(self.options, data=str(folder), **languages):
            stock = self.stock_task()
            stock.load_dataset(split, epoch=1, combine=split == "train")
            dataset = stock.dataset(split)
        theirs: dict[str, Dictionary] = dictionaries_of(stock)
        for side, ours in dictionaries_of(self).items():
            at = first_difference(ours, theirs.get(side, ours))
            if at is not None:
                raise ValueError(
                    f"the {side} dictionary in {folder} is not that in "
                    f"{self.data_folder}: they differ at id {at}. Prepare every folder "
                    "with one dictionary"
                )
        self.schema.check_folder(stock, dataset)
        return dataset
