"""What every recipe task adds to the stock task beneath it."""

from __future__ import annotations

import argparse
import os
from functools import cached_property, partial
from typing import Any

from fairseq_ext.datasets.foreign.layouts import layout_of
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.iterator import RecipeIterator, Training
from fairseq_ext.epochs.plan import Request
from fairseq_ext.epochs.planner import Planner
from fairseq_ext.epochs.split import Split
from fairseq_ext.recipe.nodes import Recipe
from fairseq_ext.recipe.parse import load_recipe
from fairseq_ext.tasks import run
from fairseq_ext.tasks.loading import RecipeLoading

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


class RecipeTask(RecipeLoading):
    """Reads the recipe and builds the epoch iterator. It goes before a fairseq task."""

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
        if recipe and recipe.validation_splits:
            run.use_validation_splits(cfg, recipe.validation_splits)
        cls.prepare(cfg, recipe)
        task = cls.construct(cfg, **kwargs)
        if recipe is not None:
            task.recipe = recipe
        return task

    @classmethod
    def prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        """Complete and check the settings, before the stock task reads them."""

    @classmethod
    def construct(cls, cfg: Any, **kwargs: Any) -> Any:
        return super().setup_task(cfg, **kwargs)  # type: ignore[misc]

    @cached_property
    def _planners(self) -> dict[int, Planner]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        # A user's closure may hold the task, and take it along to a spawned worker.
        state = {k: v for k, v in vars(self).items() if k not in ("_planners", "state")}
        return {**state, "datasets": {}, "dataset_to_epoch_iter": {}, "state": None}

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
