"""Giving a fairseq task the recipe options, under a new name."""

from __future__ import annotations

import dataclasses
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.tasks import TASK_REGISTRY, FairseqTask, register_task

from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.settings import BATCH_ORDERS

_TYPES = {
    "recipe": Optional[str],  # noqa: UP045  (fairseq reads the type's text)
    "batch_order": ChoiceEnum(list(BATCH_ORDERS)),
}


def register_recipe_task(name: str, base: type[FairseqTask] | str) -> type[Any]:
    """Register a task that is ``base`` with ``--recipe``, and return its class.

    A recipe's ``task: DIR`` nodes run ``base``'s own loader on each folder. The
    results keep their samples and collater, and are mixed, ordered and resumed like
    any other corpus.

    Args:
        name: What ``--task`` calls it.
        base: A task class, or the name that one is registered under.
    """
    stock = TASK_REGISTRY.get(base) if isinstance(base, str) else base
    if not isinstance(stock, type) or not issubclass(stock, FairseqTask):
        raise TypeError(f"base must be a fairseq task or the name of one, not {base!r}")
    if name in TASK_REGISTRY:  # fairseq's main branch would keep the first in silence.
        raise ValueError(
            f"there is already a task called {name!r}. Choose another name"
        )
    # fairseq wants class names unique too. They are set on this module for pickle.
    class_name = f"RecipeTask_{name}".replace(".", "_")
    bases = (stock,) if issubclass(stock, RecipeTask) else (RecipeTask, stock)
    task: Any = type(class_name, bases, {"__module__": __name__})
    globals()[class_name] = task
    options = task.ext_schema_class.options
    config = getattr(stock, "__dataclass", None)
    if config is not None and issubclass(config, FairseqDataclass):
        taken = options.keys() & config.__dataclass_fields__.keys()
        if taken and len(bases) > 1:
            raise ValueError(
                f"{stock.__name__} has an option `{min(taken)}` of its own, and "
                "recipes need that name. Rename it"
            )
        fields = [
            (
                key,
                _TYPES.get(key, bool),
                dataclasses.field(default=default, metadata={"help": text}),
            )
            for key, (default, text) in options.items()
        ]
        config = dataclasses.make_dataclass(
            f"{class_name}_Config", fields, bases=(config,)
        )
        config.__module__ = __name__
        globals()[config.__name__] = config
    register_task(name, dataclass=config)(task)
    return task
