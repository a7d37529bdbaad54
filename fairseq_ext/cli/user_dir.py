"""``--user-dir`` for our own commands, which have imported this package already."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from fairseq import utils

PACKAGE = Path(__file__).parents[1]


def import_user_dir(folder: str | None) -> str:
    """Import a plugin, and return the folder to name to fairseq from now on.

    A training command may name another copy of this package, such as a clone's beside
    an installed one. fairseq would refuse that as a clash of names.
    """
    if folder is None or Path(folder).resolve().name == PACKAGE.name:
        return str(PACKAGE)
    utils.import_user_module(Namespace(user_dir=folder))
    return folder
