"""Naming the stock task in a checkpoint's config, so that it loads without us."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from fairseq.tasks import TASK_DATACLASS_REGISTRY

from fairseq_ext.compat.task_hooks import settings_of


def rename_task(cfg: dict[str, Any], name: str) -> dict[str, Any]:
    """Make a config that of the task ``name``, and return the settings replaced.

    The card keeps those, and compat/task_hooks.py puts them back on loading.
    """
    cfg["task"] = copy.copy(cfg["task"])  # A Namespace is still in use by the run.
    settings, config = settings_of(cfg["task"]), TASK_DATACLASS_REGISTRY.get(name)
    replaced = {key: settings[key] for key in ("_name", "task") if key in settings}
    settings.update(dict.fromkeys(replaced, name))
    if config is not None and isinstance(cfg["task"], dict):
        # fairseq 0.12.2 refuses a setting that the task does not have.
        known = {field.name for field in dataclasses.fields(config)}
        replaced |= {key: settings.pop(key) for key in set(settings) - known}
    return replaced
