"""``fairseq-ext adopt``: make a released checkpoint ready for a recipe."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from fairseq_ext.adopt.adoption import SCRIPT, Adoption
from fairseq_ext.cli.user_dir import import_user_dir


def _new_and_old(text: str) -> tuple[str, str]:
    new, _, old = text.partition("=")
    if not (new and old):
        raise argparse.ArgumentTypeError(
            f"expected NEW=OLD, as in gsw=de, not {text!r}"
        )
    return new, old


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext adopt",
        description="Write a released model's complete dictionaries, and a copy of it "
        "with rows for the recipe's new languages and tags. Print the command that "
        "fine-tunes it.",
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="it is only read")
    add("--dict", required=True, type=Path, metavar="FILE", help="its dictionary")
    add("--target-dict", type=Path, metavar="FILE", help="if the target has its own")
    add(
        "--langs",
        metavar="LIST",
        help="its languages, in order, if it does not hold them: a file, or a,b,c",
    )
    add("--recipe", required=True, type=Path, metavar="FILE")
    add("--dest", required=True, type=Path, metavar="DIR", help="the folder to make")
    add("-s", "--source-lang", metavar="LANG")
    add("-t", "--target-lang", metavar="LANG")
    add(
        "--like",
        type=_new_and_old,
        action="extend",
        nargs="+",
        default=[],
        metavar="NEW=OLD",
        help="start a new language or tag as a related one",
    )
    add("--trim", action="store_true", help="keep only the symbols that the data uses")
    add("--task", help="default: the ext_ task that goes on from the checkpoint's")
    add("--arch", help="if this fairseq lacks the checkpoint's own")
    add("--user-dir", help="a plugin that registers the task or the architecture")
    add("--force", action="store_true", help="overwrite what is in --dest")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    import_user_dir(args.user_dir)
    logging.disable(logging.INFO)
    try:
        command = Adoption(args).write(args.dest)
    finally:
        logging.disable(logging.NOTSET)
    print(f"{args.dest / SCRIPT} fine-tunes it with:\n\n{command}")
    return 0
