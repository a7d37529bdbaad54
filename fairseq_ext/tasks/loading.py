"""Loading a split: from the recipe, or from the data folder as stock fairseq does."""

from __future__ import annotations

import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.data import Dictionary, FairseqDataset
from fairseq.tasks import FairseqTask

from fairseq_ext.core.indexed import is_indexed
from fairseq_ext.core.watch import Watch
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.datasets.foreign.layouts import first_difference
from fairseq_ext.datasets.mixing.concat import ConcatDataset
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.split import Split
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.build.builder import Builder
from fairseq_ext.recipe.build.preprocessed import find_prefix
from fairseq_ext.recipe.build.schema import Corpus, Schema, dictionaries_of
from fairseq_ext.recipe.nodes import Node, Pair, Recipe, split_kind
from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.tasks import run
from fairseq_ext.tasks.stock_data import (
    has_own_batches,
    note_stock_files,
    samples_for_itself,
    with_install_hint,
)

logger = logging.getLogger(__name__)


def folder_dictionary(cfg: Any) -> Dictionary:
    """Read the data folder's ``dict.txt`` with our reader, not fairseq's."""
    return load_dictionary(Path(utils.split_paths(cfg.data)[0]) / "dict.txt")


class RecipeLoading:
    """The loading part of :class:`~.mixin.RecipeTask`."""

    ext_schema_class: type[Schema] = Schema
    datasets: dict[str, Any]

    @classmethod
    def ext_stock_class(cls) -> Any:
        return next(base for base in cls.__mro__ if not issubclass(base, RecipeLoading))

    @property
    def ext_options(self) -> Any:
        cfg = getattr(self, "cfg", None)
        return self.args if cfg is None else cfg  # type: ignore[attr-defined]

    @property
    def ext_data_folder(self) -> str:
        return str(utils.split_paths(self.ext_options.data)[0])

    @property
    def ext_batch_order(self) -> str:
        return str(getattr(self.ext_options, "batch_order", "auto"))

    @property
    def ext_is_as_stock(self) -> bool:
        """Whether this is someone else's task, and nothing of ours was asked for."""
        is_plain = self.ext_schema_class is Schema and self.ext_batch_order == "auto"
        return is_plain and not getattr(self.ext_options, "recipe", None)

    @property
    def ext_has_own_iterator(self) -> bool:
        own = self.ext_stock_class().get_batch_iterator
        is_asked = self.ext_batch_order != "auto"
        return own is not FairseqTask.get_batch_iterator and not is_asked

    @property
    def ext_has_recipe(self) -> bool:
        """Whether there is one to read: that of a checkpoint may be long gone."""
        return os.path.exists(getattr(self.ext_options, "recipe", None) or "")

    @cached_property
    def ext_recipe(self) -> Recipe | None:
        path = getattr(self.ext_options, "recipe", None)
        return load_recipe(path) if path else None

    @cached_property
    def ext_schema(self) -> Any:
        return self.ext_schema_class(self)

    def ext_builder(self, split: str, *, maps: bool = True) -> Builder:
        return Builder(
            self.ext_schema,
            split,
            run.setting(self.ext_options, "common", "seed", 1),
            maps=maps,
        )

    def ext_unmapped_corpora(self, split: str) -> list[Corpus]:
        """Return a split's corpora as they are before maps, tags and cutting."""
        kind = "binarized" if self.ext_reads_binarized(split) else "task"
        options = {kind: Path(self.ext_data_folder), "split": split}
        node = self.ext_node_of(split) or Node(
            split, kind, self.ext_data_folder, options
        )
        return self.ext_builder(split, maps=False).corpora(node)

    def ext_reads_binarized(self, split: str) -> bool:
        """Say whether the data folder has a split that ``binarized`` can read."""
        folder, pair = Path(self.ext_data_folder), self.ext_schema.pair
        sides = [
            find_prefix(folder, split, pair, side)
            for side in range(len(self.ext_schema.fields))
        ]
        return "binarized" in self.ext_schema.kinds and all(
            is_indexed(prefix) if prefix else side and split == "test"
            for side, prefix in enumerate(sides)
        )

    def ext_node_of(self, split: str, combine: bool = False) -> Node | None:
        """Return the recipe's node for a split; None leaves it to the data folder."""
        splits = self.ext_recipe.splits if self.ext_recipe else {}
        names = [split] if split in splits else []
        if split == "valid" and combine:
            names = [name for name in splits if split_kind(name) == "valid"]
        elif split == "valid" and not names:
            # fairseq-validate asks for "valid" by default, whatever training used.
            used = run.setting(self.ext_options, "dataset", "valid_subset", split)
            if split not in used.split(","):
                names = [name for name in used.split(",") if name in splits]
        if len(names) < 2:
            return splits[names[0]] if names else None
        logger.info("`valid` is %s together", ", ".join(names))
        return Node(
            split, "corpora", splits[names[0]].where, {}, {n: splits[n] for n in names}
        )

    @cached_property
    def _ext_watches(self) -> dict[str, Watch]:
        return {}

    def ext_check_files(self) -> None:
        """Raise if a file of a loaded split has been written over."""
        for watch in self._ext_watches.values():
            watch.check()

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> Any:
        # Only what was given is passed on, since tasks differ in what they take.
        watch = self._ext_watches[split] = Watch()
        with watch.collecting():
            if self.ext_is_as_stock:
                super().load_dataset(split, *args, **kwargs)  # type: ignore[misc]
                note_stock_files(self.ext_options, split)
                if isinstance(self.datasets.get(split), DatasetView):
                    self.datasets[split] = self._ext_stock_split(split)
            else:
                kwargs.update(zip(("epoch", "combine"), args, strict=False))
                self.datasets[split] = self._ext_load(split, **kwargs)
        return self.datasets.get(split)

    def _ext_load(self, split: str, **kwargs: Any) -> Any:
        node = self.ext_node_of(split, kwargs.get("combine", False))
        if node is None:
            return self.ext_load_stock_split(split, **kwargs)
        for flag in self.ext_flags_refused(split):
            raise ValueError(
                f"{flag} cannot be honoured for the recipe's split {split!r}. "
                "Remove it, or take that split out of the recipe"
            )
        if self.ext_has_own_iterator:
            logger.warning(
                "the recipe's split %r is batched by the recipe, and not by "
                "%s.get_batch_iterator",
                *(split, self.ext_stock_class().__name__),
            )
        return self.ext_build_split(split, node, decodes="task_cfg" in kwargs)

    def ext_build_split(self, split: str, node: Node, *, decodes: bool) -> Split:
        if (
            self.ext_recipe
            and self.ext_recipe.language_tags
            and self.ext_schema.pair is None
        ):
            raise ValueError(
                f"{self.ext_recipe.path}: `language_tags` is for translation. Remove it"
            )
        with with_install_hint():
            rows = self.ext_builder(split).build(node)
        settings = node.describe()
        if self.ext_recipe and self.ext_recipe.language_tags:
            settings["`language_tags`"] = str(self.ext_recipe.language_tags)
        dataset = Split(rows, split, settings, keeps_line_numbers=decodes)
        if split == "test":  # As in fairseq's translation task.
            dataset.shuffle = False
        return dataset

    def ext_flags_refused(self, split: str) -> list[str]:
        impl = run.setting(self.ext_options, "dataset", "dataset_impl", "mmap")
        flags = {
            f"--dataset-impl {impl}": str(impl) != "mmap",
            "a list of data folders": os.pathsep
            in (getattr(self.ext_options, "data", "") or ""),
            **self.ext_schema.refused_flags(split),
        }
        return [flag for flag, is_given in flags.items() if is_given]

    def ext_run_stock_loader(self, split: str, **kwargs: Any) -> None:
        super().load_dataset(split, **kwargs)  # type: ignore[misc]

    def ext_load_stock_split(self, split: str, **kwargs: Any) -> Any:
        """Load a split from the data folder with the stock loader."""
        try:
            self.ext_run_stock_loader(split, **kwargs)
        except FileNotFoundError as error:
            if self.ext_recipe is None:
                raise
            is_off = run.setting(self.ext_options, "dataset", "disable_validation")
            if is_off and split == "valid" and "task_cfg" not in kwargs:
                return None  # fairseq 0.12.2 loads it even so, and never reads it.
            raise FileNotFoundError(
                f"{error}. The recipe has no split {split!r}; it has "
                f"{', '.join(self.ext_recipe.splits)}"
            ) from None
        note_stock_files(self.ext_options, split)
        return self._ext_stock_split(split)

    def _ext_stock_split(self, split: str) -> Any:
        """Return what the stock loader made; wrapped, unless it batches itself."""
        stock = self.datasets[split]
        is_ours = isinstance(stock, DatasetView)
        if self.ext_has_own_iterator or not isinstance(stock, FairseqDataset):
            return stock
        is_own = has_own_batches(stock)
        is_unknown = self.ext_schema_class is Schema and not is_ours
        if is_unknown and (is_own or samples_for_itself(stock)):
            return stock
        view = as_view(stock, seed=run.setting(self.ext_options, "common", "seed", 1))
        rows = self.ext_finish_stock_rows(view, split)
        if rows is view and is_own:
            return stock
        if self.ext_recipe and self.ext_recipe.language_tags:
            stock = None  # Its rows lack the tags.
        if len(rows) != len(view):
            stock = None  # Its indices are no longer ours.
        return Split(ConcatDataset({split: rows}), split, {}, stock=stock)

    def ext_finish_stock_rows(self, rows: DatasetView, split: str) -> DatasetView:
        return self.ext_schema.from_stock(rows)

    def ext_stock_task(self) -> Any:
        """Set up the stock task, with the settings as they are now."""
        return self.ext_stock_class().setup_task(self.ext_options)

    def ext_load_folder(self, folder: Path, split: str, pair: Pair | None) -> Any:
        """Run the stock task on another folder, and return its dataset."""
        if not folder.is_dir():
            raise FileNotFoundError(
                f"the folder {folder} does not exist. Paths are relative to the recipe"
            )
        languages = dict(zip(("source_lang", "target_lang"), pair or (), strict=False))
        with run.changed(self.ext_options, data=str(folder), **languages):
            stock = self.ext_stock_task()
            stock.load_dataset(split, epoch=1, combine=split == "train")
            dataset = stock.dataset(split)
            note_stock_files(self.ext_options, split)
        theirs: dict[str, Dictionary] = dictionaries_of(stock)
        for side, ours in dictionaries_of(self).items():
            at = first_difference(ours, theirs.get(side, ours))
            if at is not None:
                raise ValueError(
                    f"the {side} dictionary in {folder} is not that in "
                    f"{self.ext_data_folder}: they differ at id {at}. Prepare every "
                    "folder with one dictionary"
                )
        self.ext_schema.check_folder(stock, dataset)
        return dataset
