"""``fairseq-ext preview``: show the mix and the batches that training would get."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import sys
from pathlib import Path
from typing import Any

import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_ext.cli.user_dir import import_user_dir
from fairseq_ext.preview import figures, plot, text
from fairseq_ext.preview.contents import rows_in_training
from fairseq_ext.tasks.mixin import RecipeTask

_PLOTTED_EPOCHS = 10


def _own_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext preview",
        usage="%(prog)s DATA --task TASK --recipe FILE --max-tokens N [options]",
        description="Show the mix and the batches that training would get. It takes "
        "the arguments of fairseq-train; the model and optimiser may be left out.",
        allow_abbrev=False,
    )
    parser.add_argument("--epoch", type=int, metavar="N", help="show this epoch alone")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw shares and lengths"
    )
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument(
        "--no-examples", action="store_true", help="print no decoded rows"
    )
    return parser


def training_config(
    argv: list[str], prog: str = "fairseq-ext preview", *, needs_batch_size: bool = True
) -> Any:
    """Parse as ``fairseq-train`` does, but let the model go unnamed."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flags in (["--arch", "-a"], ["--task"], ["--user-dir"], ["--recipe"]):
        peek.add_argument(*flags)
    given, _ = peek.parse_known_args(argv)
    if given.task is None:
        argv = [*argv, "--task", "ext_translation"]
    # The parser lists the tasks, so the user's must be registered before it is made.
    argv = [*argv, "--user-dir", import_user_dir(given.user_dir)]
    task = tasks.TASK_REGISTRY.get(given.task, object)
    is_users = issubclass(task, RecipeTask) and not given.task.startswith("ext_")
    if is_users and given.recipe is None:
        # Otherwise the task may keep its own iterator, which has no plan to show.
        argv = ["--batch-order", "compact", *argv]
    parser = options.get_training_parser()
    parser.prog = prog
    if given.arch is None:
        next(a for a in parser._actions if a.dest == "arch").default = argparse.SUPPRESS
    args, unknown = options.parse_args_and_arch(parser, argv, parse_known=True)
    if unknown and given.arch is not None:
        raise ValueError(f"unrecognized arguments: {' '.join(unknown)}")
    if unknown:
        print(
            f"without --arch, these are not used: {' '.join(unknown)}", file=sys.stderr
        )
    if needs_batch_size and args.max_tokens is None and args.batch_size is None:
        raise ValueError("give --max-tokens or --batch-size, as you would to train")
    return convert_namespace_to_omegaconf(args)


def _model_limit(task: Any, cfg: Any) -> Any:
    if cfg.model is None:
        return None
    try:
        with torch.device("meta"):  # Its shapes, without the memory.
            return task.build_model(cfg.model).max_positions()
    except (RuntimeError, NotImplementedError):
        return task.build_model(cfg.model).max_positions()


def _held_out(task: Any, cfg: Any) -> list[str]:
    """Return the validation splits that training would use, and the recipe's tests."""
    names = (
        [] if cfg.dataset.disable_validation else cfg.dataset.valid_subset.split(",")
    )
    tests = [
        name
        for name in (task.ext_recipe.splits if task.ext_recipe else ())
        if name.startswith("test")
    ]
    loaded = []
    for split in dict.fromkeys(names + tests):
        try:
            task.load_dataset(split, combine=bool(cfg.dataset.combine_valid_subsets))
            loaded.append(split)
        except FileNotFoundError as error:
            if split != "valid" or task.ext_node_of(split):
                raise
            print(f"training will need a validation split: {error}", file=sys.stderr)
    return loaded


def _survey(cfg: Any, own: argparse.Namespace) -> dict[str, dict[str, Any]]:
    task = tasks.setup_task(cfg.task)
    if not isinstance(task, RecipeTask):
        raise ValueError(
            "--task must be one that takes recipes, such as ext_translation"
        )
    limit, train = _model_limit(task, cfg), cfg.dataset.train_subset
    stages = getattr(task.load_dataset(train, epoch=1, combine=True), "stages", [1])
    first = figures.iterator_for(task, cfg, limit, train, own.epoch or 1)
    updates = getattr(first, "update_stages", [0])

    def survey(split: str, epoch: int, update: int = 0) -> dict[str, Any]:
        iterator = figures.iterator_for(task, cfg, limit, split, epoch, update)
        shuffle = split == train and epoch > cfg.dataset.curriculum
        return {**figures.epoch_figures(task, iterator, shuffle), "update": update}

    epochs = [own.epoch] if own.epoch else stages
    shown = [survey(train, epoch, update) for epoch in epochs for update in updates]
    splits = {train: {**shown[0], "stages": shown}}
    if own.plot and len(updates) > 1:
        last = cfg.optimization.max_update or updates[-1] * 5 // 4 + 1
        early = (stage for stage in shown[: len(updates)] if stage["update"] < last)
        shares = {stage["update"]: stage["corpora"] for stage in early}
        plot.draw_preview(
            own.plot, shares, last, [s["corpora"] for s in shown], "update"
        )
    elif own.plot:
        last = cfg.optimization.max_epoch or max(_PLOTTED_EPOCHS, stages[-1] + 2)
        shares = {
            epoch: figures.corpus_figures(
                figures.iterator_for(task, cfg, limit, train, epoch)
            )
            for epoch in stages
            if epoch <= last
        }
        plot.draw_preview(
            own.plot, shares, last, [s["corpora"] for s in shown], "epoch"
        )
    held_out = _held_out(task, cfg)
    raw = {split: task.ext_unmapped_corpora(split) for split in (train, *held_out)}
    repeats = rows_in_training(raw.pop(train), raw)
    for split in held_out:
        if split.startswith("test"):  # Training never reads it: a long row is no error.
            cfg.dataset.skip_invalid_size_inputs_valid_test = True
        splits[split] = {**survey(split, 1), "rows_in_training": repeats[split]}
    return splits


def main(argv: list[str]) -> int:
    parser = _own_parser()
    own, rest = parser.parse_known_args(argv)
    if own.epoch is not None and own.epoch < 1:
        parser.error("--epoch counts from 1")
    if own.plot:
        plot.require_matplotlib()
    logging.disable(logging.INFO)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            splits = _survey(training_config(rest), own)
    finally:
        logging.disable(logging.NOTSET)
    if own.json:
        print(json.dumps({"splits": splits}))
    else:
        print(text.render(splits, examples=not own.no_examples))
    return 0
