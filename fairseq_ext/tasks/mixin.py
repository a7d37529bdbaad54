"""What every recipe task adds to the stock task beneath it."""

from __future__ import annotations

import argparse
import logging
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.data import Dictionary

from fairseq_ext.core.indexed import is_indexed
from fairseq_ext.datasets.adapter import as_view
from fairseq_ext.datasets.concat import ConcatDataset
from fairseq_ext.datasets.layouts import first_difference, layout_of
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.iterator import RecipeIterator, Training
from fairseq_ext.epochs.plan import Request
from fairseq_ext.epochs.planner import Planner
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

#: The version of what is saved under ``fairseq_ext`` in a checkpoint's task state.
STATE_VERSION = 1
OPTIONS: dict[str, tuple[Any, str]] = {
    "recipe": (None, "a YAML file that says how to mix and transform the data"),
    "batch_order": (
        "compact",
        "compact pads least; stock gives stock fairseq's batches in epoch 1",
    ),
    "restart_epoch": (
        False,
        "if the data has changed since a mid-epoch checkpoint, begin that epoch again",
    ),
    "keep_valid_subset": (
        False,
        "validate on --valid-subset even at its default, not on the recipe's splits",
    ),
}


class RecipeTask:
    """Reads the recipe and builds the epoch iterator. It goes before a fairseq task."""

    schema_class: type[Schema] = Schema
    datasets: dict[str, Any]

    @classmethod
    def stock_class(cls) -> Any:
        return next(base for base in cls.__mro__ if not issubclass(base, RecipeTask))

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        # First, so that these stand in place of those that fairseq would derive.
        kinds: dict[str, dict[str, Any]] = {
            "recipe": {"action": run.RecipeFlag, "metavar": "FILE"},
            "batch_order": {"choices": ("compact", "stock")},
        }
        for name, (default, text) in OPTIONS.items():
            options = kinds.get(name, {"action": "store_true"})
            flag = "--" + name.replace("_", "-")
            parser.add_argument(flag, default=default, help=text, **options)
        if parser.get_default("valid_subset") == "valid":
            parser.set_defaults(valid_subset=run.Default("valid"))
        super().add_args(parser)  # type: ignore[misc]

    @classmethod
    def setup_task(cls, cfg: Any, **kwargs: Any) -> Any:
        recipe = None
        if getattr(cfg, "recipe", None):
            run.remember(cfg, "task", "recipe", run.absolute(cfg.recipe))
            # A checkpoint must load on a machine that has neither recipe nor data.
            recipe = load_recipe(cfg.recipe) if os.path.exists(cfg.recipe) else None
        if (
            recipe
            and recipe.validation_splits
            and not getattr(cfg, "keep_valid_subset", False)
        ):
            if not run.hydra_chose_valid_subset(cfg):
                run.remember(
                    cfg, "dataset", "valid_subset", ",".join(recipe.validation_splits)
                )
        cls.prepare(cfg, recipe)
        task = cls.construct(cfg, **kwargs)
        if recipe is not None:
            task.recipe = recipe
        return task

    @classmethod
    def prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        """Complete and check the settings, before the stock task reads them."""
        folder = utils.split_paths(getattr(cfg, "data", None) or "")[0]
        if cls.schema_class.fields and cls.schema_class.dictionary_files == (
            "dict.txt",
        ):
            load_dictionary(
                Path(folder) / "dict.txt"
            )  # For its errors, which have lines.

    @classmethod
    def construct(cls, cfg: Any, **kwargs: Any) -> Any:
        return super().setup_task(cfg, **kwargs)  # type: ignore[misc]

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

    @cached_property
    def _planners(self) -> dict[int, Planner]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        # A user's closure may hold the task, and take it along to a spawned worker.
        state = {k: v for k, v in vars(self).items() if k not in ("_planners", "state")}
        return {**state, "datasets": {}, "dataset_to_epoch_iter": {}, "state": None}

    # Loading.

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
        """Say whether the data folder has a split in the form of a ``binarized`` node."""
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

    def load_stock_split(self, split: str, **kwargs: Any) -> Any:
        """Load a split from the data folder with the stock loader."""
        try:
            super().load_dataset(split, **kwargs)  # type: ignore[misc]
        except FileNotFoundError as error:
            if self.recipe is None:
                raise
            raise FileNotFoundError(
                f"{error}. The recipe has no split {split!r} either; it has "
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

    def load_folder(self, folder: Path, split: str, pair: Pair | None) -> Any:
        """Run the stock task on another folder, and return its dataset."""
        if not folder.is_dir():
            raise FileNotFoundError(
                f"the folder {folder} does not exist. Paths are relative to the recipe"
            )
        languages = dict(zip(("source_lang", "target_lang"), pair or (), strict=False))
        with run.changed(self.options, data=str(folder), **languages):
            stock = self.stock_class().setup_task(self.options)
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

    # Iterating.

    def get_batch_iterator(
        self,
        dataset: Any,
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        max_positions: Any = None,
        ignore_invalid_inputs: bool = False,
        required_batch_size_multiple: int = 1,
        seed: int = 1,
        num_shards: int = 1,
        shard_id: int = 0,
        num_workers: int = 0,
        epoch: int = 1,
        data_buffer_size: int = 0,
        disable_iterator_cache: bool = False,
        skip_remainder_batch: bool = False,
        grouped_shuffling: bool = False,
        update_epoch_batch_itr: bool = False,
    ) -> RecipeIterator:
        """Return an iterator with a fresh plan, as both cache flags would ask."""
        options, planners = self.options, self._planners
        for key in set(planners) - {id(dataset), *map(id, self.datasets.values())}:
            del planners[key]
        if id(dataset) not in planners:
            planners[id(dataset)] = Planner(self, dataset, self.schema.units_per_second)
        collator = dataset.collator if isinstance(dataset, DatasetView) else None
        if (
            isinstance(max_positions, int)
            and isinstance(dataset, Split)
            and not dataset.stock
        ):
            max_positions += self.schema.extra_positions
        request = Request(
            max_tokens,
            max_sentences,
            max_positions,
            ignore_invalid_inputs,
            required_batch_size_multiple,
            layout_of(collator).get("pad_to_multiple", 1) if collator else 1,
            seed,
        )
        training = Training(
            str(getattr(options, "batch_order", "compact")),
            tuple(run.setting(options, "optimization", "update_freq", [1])),
            getattr(options, "restart_epoch", False),
            partial(run.saved_config, options),
        )
        return RecipeIterator(
            planners[id(dataset)],
            request,
            training,
            seed=seed,
            num_shards=num_shards,
            shard_id=shard_id,
            num_workers=num_workers,
            epoch=epoch,
            buffer_size=data_buffer_size,
            skip_remainder_batch=skip_remainder_batch,
            grouped_shuffling=grouped_shuffling,
        )

    # What decoding needs to know of training.

    def own_state(self) -> dict[str, Any]:
        """Return plain values to save in checkpoints."""
        return {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        """Take in what :meth:`own_state` saved."""

    def state_dict(self) -> dict[str, Any]:
        own = {"version": STATE_VERSION, **self.own_state()}
        return {**super().state_dict(), "fairseq_ext": own}  # type: ignore[misc]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        rest = dict(state_dict)
        own = rest.pop("fairseq_ext", None)
        if own is not None and own["version"] > STATE_VERSION:
            raise ValueError(
                "the checkpoint is from a later release. Upgrade fairseq-ext"
            )
        if own is not None:
            self.load_own_state(own)
        super().load_state_dict(rest)  # type: ignore[misc]
