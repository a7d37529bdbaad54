"""Opening a recipe from Python, with no command line and no model."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import itertools
import os
from pathlib import Path
from typing import Any

from fairseq import tasks
from fairseq.dataclass.configs import CommonConfig, DatasetConfig
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY
from omegaconf import OmegaConf

from fairseq_ext.core.files import PathLike
from fairseq_ext.core.lengths import blocks, too_long
from fairseq_ext.core.watch import Watch
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.nodes import split_kind
from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checks.verdict import Checks
from fairseq_ext.tasks.flags import OPTIONS
from fairseq_ext.tasks.mixin import RecipeTask

#: These flags of ours act on fairseq's iterator and trainer, and not on a dataset.
_NOT_FOR_DATASETS = OPTIONS.keys() - {"one_corpus_batches"}
#: fairseq's length limits, and whether each applies to the source and to the target.
_LIMITS = {
    "max_source_positions": (True, False),
    "max_target_positions": (False, True),
    "max_positions": (True, True),
}


def open_recipe(
    path: PathLike,
    split: str = "train",
    *,
    data: PathLike,
    task: str = "ext_translation",
    **options: Any,
) -> DatasetView:
    """Return a recipe's split as ``fairseq-train`` would load it, with its collater.

    For example, ``open_recipe("mix.yaml", data="vocab", source_lang="de",
    target_lang="en")``. Give the result to a ``BatchLoader``.

    Args:
        path: The recipe.
        data: The task's data folder, which has the dictionaries.
        task: One of ours, or a name given to ``register_recipe_task``.
        options: The task's own flags by their Python names, and ``seed``.
    """
    recipe = load_recipe(run.absolute(os.fspath(path)))
    cfg = _config(task, data, recipe.path, options)
    opened = tasks.setup_task(cfg)
    watch = Watch()  # It also sees the files that fairseq's own loader maps.
    with watch.collecting():
        opened.load_dataset(split, epoch=1, combine=split == "train")
    if split_kind(split) == "train":
        Checks(opened.ext_splits, recipe, split).enforce()
    dataset: DatasetView = opened.datasets[split]
    dataset.file_watch = watch
    for name in sorted(options.keys() & _LIMITS.keys()):
        _check_limit(dataset, name, options[name])
    return dataset


def _check_limit(dataset: DatasetView, name: str, limit: int | None) -> None:
    """Refuse a limit that some row passes: only fairseq's iterator would apply it."""
    positions = [limit if applies else None for applies in _LIMITS[name]]
    for corpus_name, corpus in dataset.corpora.items():
        for rows in blocks(0, len(corpus)):
            if too_long(corpus.max_lengths(rows), positions) is not None:
                raise ValueError(
                    f"open_recipe cannot honour `{name}`: corpus {corpus_name!r} has "
                    f"rows longer than {limit}. Remove it, and give the recipe "
                    f"`filter: {{max_length: {limit}}}` or a `truncate` map"
                )


def _config(task: str, data: PathLike, recipe: Path, options: dict[str, Any]) -> Any:
    """Return the config that fairseq would give a task.

    fairseq's own way reads ``sys.argv`` and resets hydra, which are the caller's.
    """
    shared = _defaults(CommonConfig) | _defaults(DatasetConfig)
    shared = {name: v for name, v in shared.items() if not _is_reference(v)}
    own = _own_defaults(task, shared | options)
    encoders = {  # --bpe and --tokenizer, with the flags that their choices bring.
        flag: _defaults(REGISTRIES[flag]["dataclass_registry"].get(options.get(flag)))
        for flag in ("bpe", "tokenizer")
    }
    known = {"seed", *own, *encoders, *itertools.chain(*encoders.values())}
    _check_names(task, options, known - _NOT_FOR_DATASETS)
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in {**options, "data": data, "recipe": recipe}.items()
    }
    flat = shared | dict.fromkeys(encoders) | encoders["bpe"] | encoders["tokenizer"]
    flat |= own | given
    if task not in TASK_DATACLASS_REGISTRY:  # A legacy task has all in one namespace.
        return argparse.Namespace(**flat, task=task)
    groups = {
        "common": ["seed"],
        "dataset": ["valid_subset"],
        "task": _defaults(TASK_DATACLASS_REGISTRY[task]),
        **{flag: names for flag, names in encoders.items() if names},
    }
    names = {"task": task, **{flag: flat[flag] for flag in encoders}}
    root = {
        group: {**{key: flat[key] for key in keys}, "_name": names.get(group)}
        for group, keys in groups.items()
    }
    return OmegaConf.create(root).task


def _own_defaults(task: str, others: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults of a task's flags, some of which refer to ``others``."""
    names = [name for name, cls in TASK_REGISTRY.items() if issubclass(cls, RecipeTask)]
    if task not in names:
        raise ValueError(
            f"{task!r} is no task that takes recipes. Choose from "
            f"{', '.join(sorted(names))}, or call register_recipe_task first"
        )
    parser = argparse.ArgumentParser(add_help=False)
    TASK_REGISTRY[task].add_args(parser)
    own = {action.dest: parser.get_default(action.dest) for action in parser._actions}
    own = {name: None if v is argparse.SUPPRESS else v for name, v in own.items()}
    for name, default in _defaults(TASK_DATACLASS_REGISTRY.get(task)).items():
        if _is_reference(default):  # Such as ${common.seed}.
            target = default.strip("${}").rpartition(".")[2]
            default = others.get(target, own.get(target, default))
        own[name] = default
    return own


def _check_names(task: str, options: dict[str, Any], known: set[str]) -> None:
    for name in sorted(options.keys() - known):
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        advice = f"Did you mean `{close[0]}`?" if close else "Remove it"
        raise TypeError(f"open_recipe has no option `{name}` for {task}. {advice}")


def _defaults(config: type[Any] | None) -> dict[str, Any]:
    if config is None:
        return {}
    made = config()
    return {field.name: getattr(made, field.name) for field in dataclasses.fields(made)}


def _is_reference(default: Any) -> bool:
    return isinstance(default, str) and default.startswith("${")
