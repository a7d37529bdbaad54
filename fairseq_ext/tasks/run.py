"""Reading and changing a run's fairseq config, starting from the task's part of it."""

from __future__ import annotations

import contextlib
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from fairseq import checkpoint_utils
from hydra.core.hydra_config import HydraConfig
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf, open_dict


def _root(cfg: Any) -> Any:
    return cfg._get_parent() if isinstance(cfg, DictConfig) else None


def group(cfg: Any, name: str) -> Any:
    """Return a group of the run's config, such as ``bpe``, or None."""
    return getattr(_root(cfg), name, None)


def setting(cfg: Any, group: str, name: str, default: Any = None) -> Any:
    """Return a setting from any group of the run's config.

    A legacy task gets every flag in one namespace. Any other task gets only its own
    group, a ``DictConfig`` whose parent leads to the others.
    """
    root = _root(cfg)
    holder = cfg
    if root is not None and group != "task":
        holder = getattr(root, group, None)
    try:
        value = getattr(holder, name, None)
    except Exception:  # An interpolation whose target is missing, as in a checkpoint.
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
    """Set attributes of an object, and restore them at the end of the block."""
    before = {name: getattr(cfg, name) for name in values}
    try:
        for name, value in values.items():
            setattr(cfg, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(cfg, name, value)


def plain_flags(cfg: Any) -> dict[str, Any]:
    """Return the run's settings by group as JSON values, but for the model's.

    A legacy task's one namespace is the group ``args``.
    """
    if (root := _root(cfg)) is None:
        groups = {"args": vars(cfg)}
    else:
        sections = {**{name: root[name] for name in root}, "task": cfg}
        groups = {
            name: OmegaConf.to_container(section, resolve=True, enum_to_str=True)
            for name, section in sections.items()
            if isinstance(section, DictConfig) and name != "model"
        }
    flags: dict[str, Any] = json.loads(json.dumps(groups, default=str))
    return flags


def config_from(flags: dict[str, Any]) -> Any:
    """Return the task's config, from what ``plain_flags`` returned."""
    return (
        Namespace(**flags["args"]) if "args" in flags else OmegaConf.create(flags).task
    )


def absolute(path: str) -> str:
    """Resolve a path against the user's working folder, which hydra has left."""
    path = os.path.expanduser(path)
    return (
        to_absolute_path(path) if HydraConfig.initialized() else os.path.abspath(path)
    )


def resumed_path(cfg: Any) -> str | None:
    """Return the checkpoint whose data position this run resumes, if any."""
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
