"""Giving a fairseq task the recipe options, under a new name."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.tasks import TASK_REGISTRY, FairseqTask, register_task

from fairseq_ext.compat.task_hooks import FROM_CHECKPOINT
from fairseq_ext.tasks.fields import CollatorFactory, FieldsSchema, schema_attributes
from fairseq_ext.tasks.flags import BATCH_ORDERS, Options
from fairseq_ext.tasks.mixin import RecipeTask

_TYPES = {
    "recipe": Optional[str],  # noqa: UP045  (fairseq reads the type's text)
    "sacrebleu_tokenizer": Optional[str],  # noqa: UP045
    "skip_updates": Any,  # In YAML, it may also be a number or a list.
    "batch_order": ChoiceEnum(list(BATCH_ORDERS)),
}


def register_recipe_task(
    name: str,
    base: type[FairseqTask] | str,
    *,
    fields: str | Sequence[str] = (),
    collator: CollatorFactory | None = None,
) -> type[Any]:
    """Register a task that is ``base`` with ``--recipe``, and return its class.

    A recipe's ``task: DIR`` nodes run ``base``'s own loader on each folder. The
    results keep their samples and collater, and are mixed, ordered and resumed like
    any other corpus.

    Args:
        name: What ``--task`` calls it.
        base: A task class, or the name that one is registered under.
        fields: The fields of tokens that ``records`` and ``python`` nodes fill, as do
            ``text`` nodes for one or two fields. ``target`` uses the task's target
            dictionary, and any other its source dictionary.
        collator: From the task to a function from samples to a batch. By default,
            each of ``fields`` is padded with its dictionary's ``pad()``.
    """
    stock = TASK_REGISTRY.get(base) if isinstance(base, str) else base
    if not isinstance(stock, type) or not issubclass(stock, FairseqTask):
        raise TypeError(f"base must be a fairseq task or the name of one, not {base!r}")
    if name in TASK_REGISTRY:  # fairseq's main branch would silently keep the first.
        raise ValueError(
            f"there is already a task called {name!r}. Choose another name"
        )
    has_recipes = issubclass(stock, RecipeTask)
    # fairseq wants class names to be unique too.
    class_name = f"RecipeTask_{name}".replace(".", "_")
    members = {}
    if fields or collator is not None:
        if has_recipes:
            raise ValueError(
                f"{stock.__name__} takes recipes already, with its own fields and "
                "collator. Give the fairseq task that it extends as `base`"
            )
        attributes = schema_attributes(fields, collator)
        schema = type(f"{class_name}_Schema", (FieldsSchema,), attributes)
        members["ext_schema_class"] = _published(schema)
    bases = (stock,) if has_recipes else (RecipeTask, stock)
    task = _published(type(class_name, bases, members))
    config = getattr(stock, "__dataclass", None)
    if config is not None and issubclass(config, FairseqDataclass):
        options = task.ext_schema_class.options
        taken = options.keys() & config.__dataclass_fields__.keys()
        if taken and not has_recipes:
            raise ValueError(
                f"{stock.__name__} has an option `{min(taken)}` of its own, and "
                "recipes need that name. Rename it"
            )
        config = _published(_with_options(config, f"{class_name}_Config", options))
    register_task(name, dataclass=config)(task)
    return task


def _with_options(config: type[Any], name: str, options: Options) -> type[Any]:
    fields = [
        (
            key,
            _TYPES.get(key, bool),
            dataclasses.field(default=default, metadata={"help": text}),
        )
        for key, (default, text) in options.items()
    ]
    hidden = dataclasses.field(default=False, metadata={"help": argparse.SUPPRESS})
    fields.append((FROM_CHECKPOINT, bool, hidden))
    return dataclasses.make_dataclass(name, fields, bases=(config,))


def _published(cls: type[Any]) -> type[Any]:
    """Make a class a member of this module, where pickle will look for it."""
    cls.__module__ = __name__
    globals()[cls.__name__] = cls
    return cls
