"""``fairseq-ext preview``: show the mix and the batches that training would get."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import sys
from pathlib import Path
from typing import Any

from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_ext.cli.user_dir import import_user_dir
from fairseq_ext.preview import plot, text
from fairseq_ext.preview.survey import Survey
from fairseq_ext.tasks.mixin import RecipeTask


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
    """Parse as ``fairseq-train`` does, but do not require ``--arch``."""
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
        # By default such a task uses fairseq's iterator, which has no plan to show.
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
            survey = Survey(training_config(rest), own.epoch)
            if own.plot:
                survey.draw(own.plot)
            splits = survey.splits()
    finally:
        logging.disable(logging.NOTSET)
    if own.json:
        print(json.dumps({"splits": splits}))
    else:
        print(text.render(splits, examples=not own.no_examples))
    return 0
