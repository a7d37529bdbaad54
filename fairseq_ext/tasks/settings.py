"""The flags that every recipe task has, and typed access to a run's settings."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq import utils

from fairseq_ext.recipe.nodes import Recipe
from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.tasks import run

BATCH_ORDERS = ("auto", "compact", "stock")
#: Each flag's default and help text, by its Python name.
Options = Mapping[str, tuple[str | bool | None, str]]
OPTIONS: Options = {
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


class Settings:
    """The settings of the run that a task belongs to.

    Args:
        cfg: The task's own config, or a legacy task's namespace of all flags.
    """

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @classmethod
    def of(cls, task: Any) -> Settings:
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
        return Path(utils.split_paths(self.cfg.data)[0])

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
        return load_recipe(self.recipe_path) if self.recipe_path else None

    @property
    def recipe_if_present(self) -> Recipe | None:
        """The recipe, if its file exists. One that a checkpoint names may be gone."""
        return self.recipe if os.path.exists(self.recipe_path or "") else None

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


def add_flags(parser: argparse.ArgumentParser, options: Options) -> None:
    kinds: dict[str, dict[str, Any]] = {
        "recipe": {"action": _RecipeFlag, "metavar": "FILE"},
        "batch_order": {"choices": BATCH_ORDERS},
    }
    for name, (default, text) in options.items():
        kind = kinds.get(name, {"action": "store_true"})
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, default=default, help=text, **kind)
    if parser.get_default("valid_subset") == "valid":
        parser.set_defaults(valid_subset=_Default("valid"))


class _Default(str):
    """A default value, as opposed to the same text typed by the user."""


class _RecipeFlag(argparse.Action):
    """``--recipe``, which also makes the recipe's validation splits the default."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: Any = None
    ) -> None:
        namespace.recipe = run.absolute(values)
        namespace.keep_valid_subset = True  # So setup_task leaves this choice alone.
        if isinstance(getattr(namespace, "valid_subset", None), _Default):
            splits = load_recipe(namespace.recipe).validation_splits
            combines = getattr(namespace, "combine_valid_subsets", False)
            namespace.valid_subset = (
                ",".join(splits) if splits and not combines else "valid"
            )
