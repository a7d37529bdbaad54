"""Lets ``--task denoising`` parse its options together with BART's.

DenoisingTask.add_args (0.12.2) declares ``--max-source-positions`` and
``--max-target-positions`` after the Transformer has, and argparse refuses the
repeat. Later versions do not declare them twice.
"""

import argparse
from types import SimpleNamespace
from typing import Any

from ..source import mentions


def tolerate_repeated_options() -> bool:
    """Make the task's repeated options supply only their defaults."""
    if not mentions("fairseq.tasks.denoising", '"--max-source-positions"'):
        return False
    from fairseq.tasks.denoising import DenoisingTask

    add_args = DenoisingTask.add_args

    def add_new_args(parser: argparse.ArgumentParser) -> None:
        def add_argument(name: str, *args: Any, **kwargs: Any) -> None:
            try:
                parser.add_argument(name, *args, **kwargs)
            except argparse.ArgumentError:
                if name not in ("--max-source-positions", "--max-target-positions"):
                    raise
                parser.set_defaults(**{name[2:].replace("-", "_"): kwargs["default"]})

        add_args(SimpleNamespace(add_argument=add_argument))

    DenoisingTask.add_args = staticmethod(add_new_args)
    return True
