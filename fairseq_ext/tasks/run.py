"""The settings of the whole run, as far as a task can reach them."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from fairseq import checkpoint_utils
from hydra.core.hydra_config import HydraConfig
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, open_dict

from fairseq_ext.recipe.nodes.parse import load_recipe


def _root(cfg: Any) -> Any:
    return cfg._get_parent() if isinstance(cfg, DictConfig) else None


def group(cfg: Any, name: str) -> Any:
    """Return another group of the run's settings, or None."""
    return getattr(_root(cfg), name, None)


def setting(cfg: Any, group: str, name: str, default: Any = None) -> Any:
    """Return a setting from outside the task's own group.

    A legacy task gets every flag in one namespace. Any other gets its group alone,
    but that still knows its parent.
    """
    root = _root(cfg)
    holder = cfg
    if root is not None and group != "task":
        holder = getattr(root, group, None)
    try:
        value = getattr(holder, name, None)
    except Exception:  # An interpolation that has nothing to refer to.
        value = None
    return default if value is None else value


def remember(cfg: Any, group: str, name: str, value: Any) -> None:
    """Change a setting for the rest of the run, and so in its checkpoints."""
    root = _root(cfg)
    holders = [cfg] if root is None or group == "task" else []
    if root is not None and group in root and root[group] is not None:
        holders.append(root[group])
    for holder in holders:
        is_config = isinstance(holder, DictConfig)
        with open_dict(holder) if is_config else contextlib.nullcontext():
            setattr(holder, name, value)


@contextlib.contextmanager
def changed(cfg: Any, **values: Any) -> Iterator[None]:
    """Give a task's settings other values for a while."""
    before = {name: getattr(cfg, name) for name in values}
    try:
        for name, value in values.items():
            setattr(cfg, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(cfg, name, value)


def absolute(path: str) -> str:
    """Return a path as the user meant it: hydra changes the working folder."""
    path = os.path.expanduser(path)
    return (
        to_absolute_path(path) if HydraConfig.initialized() else os.path.abspath(path)
    )


def resumed_path(cfg: Any) -> str | None:
    """Return the checkpoint whose data position this run goes on from, if any."""
    path = setting(cfg, "checkpoint", "restore_file")
    if path == "checkpoint_last.pt":
        suffix = setting(cfg, "checkpoint", "checkpoint_suffix", "")
        folder = setting(cfg, "checkpoint", "save_dir", "")
        path = os.path.join(folder, f"checkpoint_last{suffix}.pt")
        if not os.path.exists(path):
            path = setting(cfg, "checkpoint", "continue_once")
    is_reset = setting(cfg, "checkpoint", "reset_dataloader")
    return path if path and os.path.exists(path) and not is_reset else None


def saved_config(cfg: Any) -> Any:
    """Return the settings in the checkpoint that this run resumes, or None."""
    path = resumed_path(cfg)
    return path and checkpoint_utils.load_checkpoint_to_cpu(path).get("cfg")


class Default(str):
    """A default value, as opposed to the same text typed by the user."""


class RecipeFlag(argparse.Action):
    """``--recipe``, which also makes its validation splits the default ones."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: Any = None
    ) -> None:
        namespace.recipe = absolute(values)
        namespace.keep_valid_subset = True  # The choice is made here, once.
        if isinstance(getattr(namespace, "valid_subset", None), Default):
            splits = load_recipe(namespace.recipe).validation_splits
            combines = getattr(namespace, "combine_valid_subsets", False)
            namespace.valid_subset = (
                ",".join(splits) if splits and not combines else "valid"
            )


def use_validation_splits(cfg: Any, splits: list[str], default: str = "valid") -> None:
    """Validate on the recipe's splits where no flag has settled it, as under hydra."""
    if setting(cfg, "dataset", "combine_valid_subsets"):
        remember(cfg, "dataset", "valid_subset", "valid")  # The only one then loaded.
        return
    # Hydra keeps no record of whether a value at its default was given.
    is_typed = any(a.lstrip("+").startswith("dataset.valid_subset=") for a in sys.argv)
    is_kept = is_typed or getattr(cfg, "keep_valid_subset", False)
    if not is_kept and setting(cfg, "dataset", "valid_subset") == default:
        remember(cfg, "dataset", "valid_subset", ",".join(splits))
