"""``fairseq-ext path``: prints the folder to give to fairseq's ``--user-dir``."""

import argparse
from importlib.util import find_spec
from pathlib import Path


def main(argv: list[str]) -> int:
    """Prints where the package is, without importing it."""
    argparse.ArgumentParser(
        prog="fairseq-ext path",
        description="Print the folder to give to fairseq's --user-dir.",
    ).parse_args(argv)
    spec = find_spec("fairseq_ext")
    if spec is None or spec.origin is None:
        raise ImportError("the fairseq_ext package is missing; reinstall fairseq-ext")
    print(Path(spec.origin).parent)
    return 0
