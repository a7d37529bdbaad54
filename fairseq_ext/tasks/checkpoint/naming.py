"""Which task a checkpoint's config names: the stock one on disk, and ours in use."""

from __future__ import annotations

import argparse
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY
from omegaconf import DictConfig, open_dict

from fairseq_ext.compat.task_hooks import settings_of
from fairseq_ext.tasks.flags import flag_of


def rename_task(cfg: dict[str, Any], name: str) -> dict[str, Any]:
    """Make a config that of the task ``name``, and return the settings replaced.

    The card keeps those, and compat/task_hooks.py puts them back on loading.
    """
    for key, section in cfg.items():
        # A legacy model or optimizer has a copy of every flag. CTranslate2's converter
        # sets up the task from the model's. These are copied, as the run uses them.
        has_flags = isinstance(section, argparse.Namespace) and "task" in section
        if has_flags and key != "task":
            cfg[key] = argparse.Namespace(**{**vars(section), "task": name})
    cfg["task"] = copy.copy(cfg["task"])
    settings, config = settings_of(cfg["task"]), TASK_DATACLASS_REGISTRY.get(name)
    replaced = {key: settings[key] for key in ("_name", "task") if key in settings}
    settings.update(dict.fromkeys(replaced, name))
    if config is not None and isinstance(cfg["task"], dict):
        # fairseq 0.12.2 refuses a setting that the task does not have.
        known = {field.name for field in dataclasses.fields(config)}
        replaced |= {key: settings.pop(key) for key in set(settings) - known}
    return replaced


def take_over(task: Any, cfg: Any, overrides: Mapping[str, Any]) -> None:
    """Make a loaded checkpoint's config that of ``task``, which ``overrides`` names.

    fairseq-validate sets up the checkpoint's task, whatever ``--task`` says, and drops
    any flag that the checkpoint's config lacks.
    """
    saved, options = cfg.task, task.ext_schema_class.options
    if not isinstance(saved, DictConfig):
        return  # A legacy task's namespace takes every override, `task` included.
    trained = TASK_REGISTRY.get(saved._name)
    with open_dict(saved):
        if trained is task.ext_stock_class():
            saved._name, trained = overrides["task"], task
        known = getattr(getattr(trained, "ext_schema_class", None), "options", {})
        for name in (name for name in options if name in overrides):
            if name not in known:
                raise ValueError(
                    f"{flag_of(name)} cannot be honoured: this checkpoint is of the "
                    f"task {saved._name}, and is always loaded with that. Make it one "
                    f"of {overrides['task']} with `fairseq-ext adopt`, or give its "
                    "task recipes with register_recipe_task"
                )
            saved[name] = overrides[name]
