"""Finds the command that was asked for, runs it and reports its errors."""

import argparse
import logging
import os
import re
import sys
import warnings
from importlib import import_module

TRACEBACK_SWITCH = "FAIRSEQ_EXT_TRACEBACK"
# A terminal would obey these in the name of a file. Line breaks may be the message's.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# Each module has `main(argv) -> int`, and is imported only when it is asked for.
_COMMANDS = {
    "setup": (".setup", "install fairseq if it is missing, and check that it works"),
    "path": (".path", "print the folder to give to fairseq's --user-dir"),
    "demo": ("fairseq_ext.cli.demo", "train a tiny model on a generated mix"),
    "preview": (
        "fairseq_ext.cli.preview",
        "show the mix and batches that training would get",
    ),
    "report": (
        "fairseq_ext.cli.report",
        "show each corpus's share and loss from a run's log",
    ),
    "rows": ("fairseq_ext.cli.rows", "show the lines that an update trained on"),
    "verify": (
        "fairseq_ext.cli.verify",
        "check that a run's files are still those it trained on",
    ),
    "prepare": ("fairseq_ext.cli.prepare", "read a recipe's files into the cache"),
    "score": ("fairseq_ext.cli.score", "write a model's loss on each line of a corpus"),
    "translate": ("fairseq_ext.cli.translate", "translate each line of a corpus"),
    "cache": ("fairseq_ext.cli.cache", "list the cache, or remove unused entries"),
    "vocab": ("fairseq_ext.cli.vocab", "build dictionaries from a recipe"),
    "adopt": ("fairseq_ext.cli.adopt", "make a released model ready for a recipe"),
    "unpack": (
        "fairseq_ext.cli.unpack",
        "write out a checkpoint's tokenizer and language tags",
    ),
    "vectors": (
        "fairseq_ext.cli.vectors",
        "turn word vectors into an embedding file for a dictionary",
    ),
}


def main(argv: list[str] | None = None) -> int:
    """Runs ``fairseq-ext COMMAND ...`` and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    # The first word names the command. The command parses the rest, --help included.
    args = parser.parse_args(argv[:1])
    if args.version:
        from importlib.metadata import version

        print(f"fairseq-ext {version('fairseq-ext')}")
        return 0
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    return _run(args.command, argv[1:])


def _run(command: str, argv: list[str]) -> int:
    module_name, _ = _COMMANDS[command]
    # Importing fairseq logs "Please install tensorboardX", which no command here needs.
    logging.getLogger("fairseq.tasks.text_to_speech").setLevel(logging.WARNING)
    # fairseq's git main turns on every library's messages for debugging.
    logging.getLogger("filelock").setLevel(logging.INFO)
    # fairseq imports fairscale, if installed, which warns of its own old calls.
    warnings.filterwarnings("ignore", category=FutureWarning, module="fairscale")
    try:
        status: int = import_module(module_name, __package__).main(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, `head` say, has seen enough. Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ImportError, KeyboardInterrupt) as error:
        if os.environ.get(TRACEBACK_SWITCH, "") not in ("", "0"):
            raise
        if isinstance(error, KeyboardInterrupt):
            return 130
        message = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(error))
        print(f"fairseq-ext {command}: error: {message}", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<11}{text}" for name, (_, text) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="fairseq-ext",
        usage="%(prog)s [-h] [--version] COMMAND ...",
        description=f"commands:\n{listing}",
        epilog="`fairseq-ext COMMAND --help` lists a command's options.\n"
        f"Set {TRACEBACK_SWITCH}=1 to see the traceback of an error.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version")
    parser.add_argument(
        "command",
        nargs="?",
        choices=list(_COMMANDS),
        metavar="COMMAND",
        help=argparse.SUPPRESS,
    )
    return parser
