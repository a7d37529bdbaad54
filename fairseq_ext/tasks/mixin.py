"""What every recipe task adds to the stock task beneath it."""

from __future__ import annotations

import argparse
import os
from functools import cached_property, partial
from typing import Any

from fairseq.tasks import TASK_REGISTRY

from fairseq_ext.compat.task_hooks import settings_of
from fairseq_ext.datasets.foreign.layouts import layout_of
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.iterator import RecipeIterator, Training
from fairseq_ext.epochs.plan import Request
from fairseq_ext.epochs.planner import Planner
from fairseq_ext.epochs.split import Split
from fairseq_ext.epochs.steering.iterator import SteeredIterator, SteeredPlanner
from fairseq_ext.recipe.nodes import Recipe
from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.tasks import run
from fairseq_ext.tasks.step_hooks import Watching
from fairseq_ext.tasks.stock_data import has_own_batches, has_plain_sizes
from fairseq_ext.tasks.unknowns import UnknownColumn

BATCH_ORDERS = ("auto", "compact", "stock")
OPTIONS: dict[str, tuple[Any, str]] = {
    "recipe": (None, "a YAML file that says how to mix and transform the data"),
    "batch_order": (
        "auto",
        "compact pads least; stock gives stock fairseq's batches in epoch 1; auto is "
        "compact, except for a task of your own that has no recipe",
    ),
    "restart_epoch": (
        False,
        "if the data has changed since a mid-epoch checkpoint, begin that epoch again",
    ),
    "keep_valid_subset": (
        False,
        "validate on --valid-subset even at its default, not on the recipe's splits",
    ),
    "corpus_metrics": (False, "log the loss and the share of each corpus"),
    "one_corpus_batches": (
        False,
        "make each batch from one corpus, the same on all ranks in a step",
    ),
}
_DERIVED = (
    *("_ext_planners", "_ext_watches", "ext_codec"),
    *("_ext_helm", "_ext_trainer", "_ext_iterated"),
)


class RecipeTask(Watching):
    """Reads the recipe and builds the epoch iterator. It goes before a fairseq task.

    That task may be anyone's, so each name here is either one of fairseq's own hooks
    or begins with ``ext_``.
    """

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        # First, so that these stand in place of those that fairseq would derive.
        kinds: dict[str, dict[str, Any]] = {
            "recipe": {"action": run.RecipeFlag, "metavar": "FILE"},
            "batch_order": {"choices": BATCH_ORDERS},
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
        cls.ext_prepare(cfg, recipe)
        task = cls.ext_construct(cfg, **kwargs)
        if recipe is not None:
            task.ext_recipe = recipe
        return task

    @classmethod
    def ext_prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        """Complete and check the settings, before the stock task reads them."""

    @classmethod
    def ext_construct(cls, cfg: Any, **kwargs: Any) -> Any:
        return super().setup_task(cfg, **kwargs)  # type: ignore[misc]

    @cached_property
    def _ext_planners(self) -> dict[int, Planner]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        # A user's closure may hold the task, and take it along to a spawned worker.
        own = getattr(super(), "__getstate__", None)
        state = dict(own() if own else vars(self))
        for derived in _DERIVED:
            state.pop(derived, None)
        return {**state, "datasets": {}, "dataset_to_epoch_iter": {}, "state": None}

    def get_batch_iterator(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Return our iterator, or the task's own where only that gives its batches."""
        self.ext_check_files()
        self._ext_iterated = dataset
        if self._ext_can_plan(dataset):
            return self._ext_iterator(dataset, *args, **kwargs)
        return super().get_batch_iterator(dataset, *args, **kwargs)  # type: ignore[misc]

    def _ext_can_plan(self, dataset: Any) -> bool:
        if isinstance(dataset, Split):
            return True
        if self.ext_has_own_iterator:
            return False
        if isinstance(dataset, DatasetView):
            return True
        if self.ext_is_as_stock:
            options = self.ext_options
            is_fixed = run.setting(
                options, "distributed_training", "fix_batches_to_gpus"
            )
            return not is_fixed and not has_own_batches(dataset)
        return has_plain_sizes(dataset)

    def _ext_iterator(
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
        options, planners = self.ext_options, self._ext_planners
        for key in set(planners) - {id(dataset), *map(id, self.datasets.values())}:
            del planners[key]
        is_steered = isinstance(dataset, DatasetView) and dataset.traits.steered
        if id(dataset) not in planners:
            unknowns = UnknownColumn(self, getattr(dataset, "name", None))
            planners[id(dataset)] = (SteeredPlanner if is_steered else Planner)(
                self, dataset, self.ext_schema.units_per_second, unknowns
            )
        collator = dataset.collator if isinstance(dataset, DatasetView) else None
        if (
            isinstance(max_positions, int)
            and isinstance(dataset, Split)
            and not dataset.stock
        ):
            max_positions += self.ext_schema.extra_positions
        request = Request(
            max_tokens,
            max_sentences,
            max_positions,
            ignore_invalid_inputs,
            required_batch_size_multiple,
            layout_of(collator).get("pad_to_multiple", 1) if collator else 1,
            seed,
            one_corpus=self._ext_keeps_apart(dataset),
        )
        order = self.ext_batch_order
        if order == "auto":
            is_stock = self.ext_is_as_stock and not isinstance(dataset, DatasetView)
            order = "stock" if is_stock else "compact"
        training = Training(
            order,
            tuple(run.setting(options, "optimization", "update_freq", [1])),
            getattr(options, "restart_epoch", False),
            partial(run.saved_config, options),
            run.setting(options, "dataset", "update_ordered_indices_seed", False),
            self.ext_check_files,
        )
        kind: Any = (
            partial(SteeredIterator, helm=self._ext_helm)
            if is_steered
            else RecipeIterator
        )
        iterator: RecipeIterator = kind(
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
        return iterator

    def ext_start_from(self, state: dict[str, Any], trainer: Any) -> None:
        super().ext_start_from(state, trainer)
        iterator = state.get("extra_state", {}).get("train_iterator") or {}
        settings = iterator.get("fairseq_ext", {}).get("settings", {})
        # A run goes on in the order that it had, though that is not today's default.
        if settings.get("--batch-order") == "compact" and self.ext_is_as_stock:
            name = settings_of(state["cfg"]["task"]).get("_name")
            if TASK_REGISTRY.get(name) is type(self):
                run.remember(self.ext_options, "task", "batch_order", "compact")
