"""Making the epoch iterator that fairseq asks a task for."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from fairseq.tasks import TASK_REGISTRY
from fairseq.utils import resolve_max_positions

from fairseq_ext.compat.task_hooks import settings_of
from fairseq_ext.core.errors import errors_from
from fairseq_ext.corpus.foreign.adapter import as_view
from fairseq_ext.corpus.foreign.layouts import layout_of
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.epochs.epoch import Dealing
from fairseq_ext.epochs.iterator import RecipeIterator, Training, plan_settings
from fairseq_ext.epochs.ranks import together
from fairseq_ext.epochs.steering import probes
from fairseq_ext.epochs.steering.context import SteeringContext, Target
from fairseq_ext.planning.mix_log import MixLog
from fairseq_ext.planning.plan import Order, Request
from fairseq_ext.planning.planner import Planner
from fairseq_ext.planning.stock_planner import StockPlanner
from fairseq_ext.recipe.nodes.kinds import MixNode
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checks.verdict import Checks
from fairseq_ext.tasks.held_out import HeldOutCheck
from fairseq_ext.tasks.splits import Splits, corpus_names, has_one_corpus_batches
from fairseq_ext.tasks.stock_data import has_own_batches, has_plain_sizes
from fairseq_ext.tasks.tracing import Tracing


class Iterators:
    """Makes a task's iterators, and keeps each dataset's planner between epochs."""

    def __init__(self, splits: Splits) -> None:
        self._splits, self._schema = splits, splits.schema
        self._task, self._settings = splits.schema.task, splits.schema.settings
        self._planners: dict[tuple[int, str, bool], Planner] = {}
        self._trainer: Callable[[], Any] = lambda: None
        self._is_checked = False
        self.tracing = tracing = Tracing(splits)
        self._steering = SteeringContext(
            self._target, lambda: self._trainer(), lambda: tracing.skipped_updates
        )
        self._held_out = HeldOutCheck(splits)

    def meet_trainer(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)
        self._held_out.check_slices()
        self.tracing.meet_trainer(trainer)

    def start_from(self, checkpoint: dict[str, Any]) -> None:
        """Keep a resumed run's batch order, and compare its held-out rows."""
        self._held_out.start_from(checkpoint)
        self.tracing.start_from(checkpoint)
        iterator = checkpoint.get("extra_state", {}).get("train_iterator") or {}
        saved = iterator.get("fairseq_ext", {}).get("settings", {})
        if saved.get("--batch-order") == "compact" and self._splits.is_as_stock:
            name = settings_of(checkpoint["cfg"]["task"]).get("_name")
            if TASK_REGISTRY.get(name) is type(self._task):
                self._settings.remember("task", "batch_order", "compact")

    def can_plan(self, dataset: Any) -> bool:
        """Say whether our iterator serves a dataset. If not, the stock task's does."""
        if getattr(dataset, "split_settings", None) is not None:
            return True
        if self._splits.has_own_iterator:
            return False
        if isinstance(dataset, DatasetView):
            return True
        if self._splits.is_as_stock:
            is_fixed = self._settings.get("distributed_training", "fix_batches_to_gpus")
            return not is_fixed and not has_own_batches(dataset)
        return has_plain_sizes(dataset)

    def note_stock_iterator(self, dataset: Any) -> None:
        """Hear that a dataset gets the stock task's iterator, and not ours."""
        if self._splits.name_of(dataset) == self._splits.training_name:
            self.tracing.keep_files_only(dataset)

    def make(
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
        """Take the arguments of ``FairseqTask.get_batch_iterator``.

        Every epoch is planned anew, so the two flags on caching change nothing.
        """
        settings = self._settings
        collator = dataset.collator if isinstance(dataset, DatasetView) else None
        is_from_recipe = getattr(dataset, "is_from_recipe", False)
        if any(getattr(dataset, "budgets", ())):
            max_positions = self._without_budget(max_positions, max_tokens)
        if isinstance(max_positions, int) and is_from_recipe:
            max_positions += self._schema.extra_positions
        request = Request(
            max_tokens,
            max_sentences,
            max_positions,
            ignore_invalid_inputs,
            required_batch_size_multiple,
            layout_of(collator).get("pad_to_multiple", 1) if collator else 1,
            seed,
            self._order(dataset),
            one_corpus=has_one_corpus_batches(dataset, settings),
        )
        split, turns = self._splits.training_name, None
        update_freq = tuple(settings.get("optimization", "update_freq", [1]))
        if self._trainer() and self._splits.name_of(dataset) == split:
            dealing = Dealing(
                shard_id,
                num_shards,
                update_freq,
                grouped_shuffling,
                skip_remainder_batch,
            )
            planned_with = plan_settings(dataset, request, dealing)
            turns = self.tracing.turns_for(dataset, epoch, dealing, planned_with)
            self._check_once(split, epoch)
        training = Training(
            update_freq,
            settings.restart_epoch,
            settings.get("dataset", "update_ordered_indices_seed", False),
            partial(run.saved_config, settings.cfg),
            partial(self._task.has_sharded_data, split),
            self._splits.check_files,
            self._steering,
            self._held_out.state,
            turns,
        )
        return RecipeIterator(
            self.planner(dataset, request),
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

    def _without_budget(self, max_positions: Any, max_tokens: int | None) -> Any:
        """Take --max-tokens out of the trainer's limit, as a corpus may have more."""
        trainer = self._trainer()
        of_model = trainer.get_model().max_positions() if trainer else None
        own = resolve_max_positions(self._task.max_positions(), of_model)
        is_folded = resolve_max_positions(own, max_tokens) == max_positions
        return own if is_folded else max_positions

    def _check_once(self, split: str, epoch: int) -> None:
        """Run the checks before training on the first rank, and stop all on a fault."""
        recipe = self._settings.recipe
        if recipe and not self._is_checked:
            with together(self._splits.world_size, "the checks") as is_first_rank:
                if is_first_rank:
                    Checks(self._splits, recipe, split, epoch).enforce()
            self._is_checked = True

    def _order(self, dataset: Any) -> Order:
        if self._settings.batch_order != "auto":
            return Order(self._settings.batch_order)
        is_stock = self._splits.is_as_stock and not isinstance(dataset, DatasetView)
        return Order.STOCK if is_stock else Order.COMPACT

    def planner(self, dataset: Any, request: Request) -> Planner:
        """Return the planner of a dataset under a limit. Forget unloaded datasets'."""
        in_use = {id(dataset), *map(id, self._task.datasets.values())}
        self._planners = {k: p for k, p in self._planners.items() if k[0] in in_use}
        key = id(dataset), repr(request.length_limit), request.skips_long_rows
        if key not in self._planners and not isinstance(dataset, DatasetView):
            self._planners[key] = StockPlanner(dataset, request, task=self._task)
        elif key not in self._planners:
            split = self._splits.name_of(dataset)
            log = MixLog(
                split or str(getattr(dataset, "name", "data")),
                self._schema.units_per_second,
                self._splits.unknown_rates(split).add_column,
            )
            self._planners[key] = Planner(dataset, request, task=self._task, log=log)
        return self._planners[key]

    def _target(self, toward: str) -> Target:
        """Load the split, or the corpus of one, that ``adapt`` steers toward."""
        probes.check_supported(self._settings.get)
        split, _, corpus = toward.partition("/")
        recipe = self._settings.recipe
        lines = (
            f"{node.line_of('adapt')}: "
            for node in (recipe.walk() if recipe else ())
            if isinstance(node, MixNode)
            and node.adapt
            and node.adapt["toward"] == toward
        )
        with errors_from(f"{next(lines, '')}adapt cannot steer toward {split!r}"):
            if self._task.datasets.get(split) is None:
                self._task.load_dataset(split, combine=False, epoch=1)
            dataset = self._task.datasets.get(split)
            if dataset is None:
                raise ValueError("there is no such split")
            return Target.of(as_view(dataset), corpus_names(dataset), corpus)
