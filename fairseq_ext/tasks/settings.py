"""Typed access to the settings of a run."""

from __future__ import annotations

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq import utils

from fairseq_ext.compat.task_hooks import FROM_CHECKPOINT
from fairseq_ext.recipe.nodes import Recipe
from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.tasks import run

#: A setting that only ``fairseq-ext rows`` makes: the recipe as training read it.
RECIPE_TEXT = "ext_recipe_text"


class RunSettings:
    """The settings of the run that a task belongs to.

    Args:
        cfg: The task's own config, or a legacy task's namespace of all flags.
    """

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @classmethod
    def of(cls, task: Any) -> RunSettings:
        cfg = getattr(task, "cfg", None)
        return cls(task.args if cfg is None else cfg)

    def get(self, group: str, name: str, default: Any = None) -> Any:
        """Return a setting from any group of the run's config, such as ``dataset``."""
        return run.setting(self.cfg, group, name, default)

    def remember(self, group: str, name: str, value: Any) -> None:
        """Change a setting for the rest of the run, and so in its checkpoints."""
        run.remember(self.cfg, group, name, value)

    @property
    def data_folder(self) -> Path:
        return Path(utils.split_paths(str(self.get("task", "data", "")))[0])

    @property
    def seed(self) -> int:
        return int(self.get("common", "seed", 1))

    @property
    def batch_order(self) -> str:
        return str(self.get("task", "batch_order", "auto"))

    @property
    def corpus_metrics(self) -> bool:
        return bool(self.get("task", "corpus_metrics"))

    @property
    def one_corpus_batches(self) -> bool:
        return bool(self.get("task", "one_corpus_batches"))

    @property
    def restart_epoch(self) -> bool:
        return bool(self.get("task", "restart_epoch"))

    @property
    def recipe_path(self) -> str | None:
        return self.get("task", "recipe") or None

    @cached_property
    def recipe(self) -> Recipe | None:
        """The recipe, if one is named. A missing file is an error."""
        text = self.get("common", RECIPE_TEXT)
        return load_recipe(self.recipe_path, text) if self.recipe_path else None

    @property
    def recipe_if_present(self) -> Recipe | None:
        """The recipe, if its file exists. One that a checkpoint names may be gone."""
        is_present = os.path.exists(self.recipe_path or "")
        return self.recipe if is_present or self.get("common", RECIPE_TEXT) else None

    @property
    def given_recipe(self) -> Recipe | None:
        """The recipe, if the user named it, and not just the checkpoint being read."""
        return None if self.get("task", FROM_CHECKPOINT) else self.recipe_if_present

    def use_validation_splits(self, splits: list[str], default: str = "valid") -> None:
        """Validate on these splits, unless the user chose some.

        Under ``fairseq-train``, ``--recipe`` has done so already. This is for hydra.
        """
        if self.get("dataset", "combine_valid_subsets"):
            # fairseq then loads only the split of this name.
            self.remember("dataset", "valid_subset", "valid")
            return
        # Hydra keeps no record of whether a value at its default was given.
        overrides = (argument.lstrip("+") for argument in sys.argv)
        is_typed = any(text.startswith("dataset.valid_subset=") for text in overrides)
        is_kept = is_typed or self.get("task", "keep_valid_subset")
        if not is_kept and self.get("dataset", "valid_subset") == default:
            self.remember("dataset", "valid_subset", ",".join(splits))
