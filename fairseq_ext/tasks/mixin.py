"""The hooks that every recipe task adds to the stock task beneath it."""

from __future__ import annotations

import argparse
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fairseq.tasks import TASK_REGISTRY

from fairseq_ext.compat.stock_input import expect_input
from fairseq_ext.recipe.nodes import Recipe
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checkpoint import naming
from fairseq_ext.tasks.checkpoint.card import Card
from fairseq_ext.tasks.flags import add_flags
from fairseq_ext.tasks.iterators import Iterators
from fairseq_ext.tasks.metrics import Metrics
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.settings import RunSettings
from fairseq_ext.tasks.splits import Splits

if TYPE_CHECKING:
    from fairseq.tasks import FairseqTask as _Stock
else:
    _Stock = object


class RecipeTask(_Stock):
    """Hands fairseq's hooks to the task's parts. List it before a fairseq task.

    That task may be anyone's, so each name here is either one of fairseq's own hooks
    or begins with ``ext_``.
    """

    ext_schema_class: type[TaskSchema] = TaskSchema
    ext_splits_class: type[Splits] = Splits

    # The parts. Each is made on first use, as the stock task's __init__ is untouched.

    @cached_property
    def ext_schema(self) -> TaskSchema:
        return self.ext_schema_class(self, self.ext_stock_class())

    @cached_property
    def ext_card(self) -> Card:
        return Card(self.ext_schema)

    @cached_property
    def ext_splits(self) -> Splits:
        return self.ext_splits_class(self.ext_schema, self.ext_card)

    @cached_property
    def ext_metrics(self) -> Metrics:
        return Metrics(self.ext_splits)

    @cached_property
    def ext_iterators(self) -> Iterators:
        return Iterators(self.ext_splits)

    def __getstate__(self) -> dict[str, Any]:
        # A user's closure may hold the task, and take it along to a spawned worker.
        own = getattr(super(), "__getstate__", None)
        state = dict(own() if own else vars(self))
        for part in ("ext_splits", "ext_metrics", "ext_iterators"):
            state.pop(part, None)
        return {**state, "datasets": {}, "dataset_to_epoch_iter": {}, "state": None}

    # Setting up.

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        # Ours go first, or fairseq would derive plainer ones from the dataclass.
        add_flags(parser, cls.ext_schema_class.options)
        super().add_args(parser)

    @classmethod
    def setup_task(cls, cfg: Any, **kwargs: Any) -> Any:
        settings = RunSettings(cfg)
        if settings.recipe_path:
            settings.remember("task", "recipe", run.absolute(settings.recipe_path))
        # A checkpoint must load on a machine that has neither recipe nor data.
        recipe = settings.recipe_if_present
        if recipe and recipe.validation_splits:
            settings.use_validation_splits(recipe.validation_splits)
        cls.ext_prepare(cfg, recipe)
        task = cls.ext_construct(cfg, **kwargs)
        if recipe is not None:
            task.ext_schema.settings.recipe = recipe  # So it is parsed only once.
        return task

    @classmethod
    def ext_prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        """Complete and check the settings, before the stock task reads them."""

    @classmethod
    def ext_construct(cls, cfg: Any, **kwargs: Any) -> Any:
        return super().setup_task(cfg, **kwargs)

    @classmethod
    def ext_stock_class(cls) -> Any:
        return cls.__mro__[cls.__mro__.index(RecipeTask) + 1]

    # Data.

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> Any:
        return self.ext_splits.load(split, *args, **kwargs)

    def get_batch_iterator(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Return our iterator, or the task's own where only that gives its batches."""
        self.ext_splits.check_files()
        self.ext_metrics.note_iterator(dataset)
        if self.ext_iterators.can_plan(dataset):
            return self.ext_iterators.make(dataset, *args, **kwargs)
        self.ext_iterators.note_stock_iterator(dataset)
        return super().get_batch_iterator(dataset, *args, **kwargs)

    # Steps.

    def train_step(
        self, sample: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = partial(super().train_step, sample, model, criterion, *args, **kwargs)
        is_dummy = bool(kwargs.get("ignore_grad"))
        return self.ext_metrics.train_step(step, sample, criterion, is_dummy=is_dummy)

    def valid_step(
        self, sample: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = partial(super().valid_step, sample, model, criterion, *args, **kwargs)
        return self.ext_metrics.valid_step(step, sample, criterion)

    def reduce_metrics(self, logging_outputs: Any, *args: Any, **kwargs: Any) -> None:
        stock_logs = self.ext_metrics.without_sums(logging_outputs)
        super().reduce_metrics(stock_logs, *args, **kwargs)
        self.ext_metrics.reduce(logging_outputs)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **self.ext_card.own_entry()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(Card.without_entries(state_dict))
        self.ext_card.load(state_dict)
        if self.ext_schema.trained is not None and self.ext_schema.fields:
            # With no tokenizer to apply, raw text would become <unk>.
            lacks_tokenizer = self.ext_card.codec is None
            expect_input(self, pieces=lacks_tokenizer)

    def build_tokenizer(self, args: Any) -> Any:
        return self.ext_card.decoding.as_tokenizer(super().build_tokenizer(args))

    def build_bpe(self, args: Any) -> Any:
        """Tokenise and detokenise as in training, unless ``--bpe`` says how."""
        return self.ext_card.decoding.as_bpe(super().build_bpe(args))

    # fairseq has no such hooks, so compat/task_hooks.py calls these.

    def ext_meet_trainer(self, trainer: Any) -> None:
        self.ext_iterators.meet_trainer(trainer)
        if self.ext_schema.settings.corpus_metrics:
            self.ext_metrics.check_criterion(trainer.get_criterion())

    def ext_start_from(self, checkpoint: dict[str, Any], trainer: Any) -> None:
        """See the checkpoint that training is about to resume or fine-tune."""
        self.ext_card.start_from(checkpoint, trainer)
        self.ext_iterators.start_from(checkpoint)

    def ext_complete_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the card and the count of turns to a checkpoint, before it is written."""
        self.ext_card.write(checkpoint, self.ext_name_stock_task(checkpoint["cfg"]))
        self.ext_iterators.tracing.write(checkpoint)

    @classmethod
    def ext_name_stock_task(cls, cfg: Any) -> dict[str, Any]:
        """Put the stock task in a checkpoint's config; return the settings replaced.

        A user's subclass is left in place, since it may build another model.
        """
        stock = cls.ext_stock_class()
        names = [name for name, task in TASK_REGISTRY.items() if task is stock]
        above = cls.__mro__[: cls.__mro__.index(stock)]
        is_ours = all(base.__module__.startswith("fairseq_ext.") for base in above)
        if not (names and is_ours and isinstance(cfg, dict)):
            return {}
        return naming.rename_task(cfg, names[0])

    @classmethod
    def ext_take_over(cls, cfg: Any, overrides: dict[str, Any]) -> None:
        """See the config of a checkpoint that is being loaded with this ``--task``."""
        naming.take_over(cls, cfg, overrides)
