"""Running fairseq's commands and ours, for the parts that train a model."""

from __future__ import annotations

import contextlib
import io
import subprocess
import sysconfig
from pathlib import Path

import fairseq_ext
from fairseq_ext.cli import vocab

USER_DIR = Path(fairseq_ext.__file__).parent


def program(name: str) -> Path:
    """Return this environment's copy of a command, whatever is on the PATH."""
    return Path(sysconfig.get_path("scripts")) / name


def output_of(name: str, *arguments: object) -> str:
    """Run a command in a new process, and return all that it printed."""
    done = subprocess.run(
        [program(name), *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def make_vocab(recipe: Path, *flags: object) -> None:
    """Write German and English dictionaries beside the recipe, in silence."""
    arguments = ["--recipe", recipe, "--dest", recipe.parent, "-s", "de", "-t", "en"]
    with contextlib.redirect_stdout(io.StringIO()):
        vocab.main([str(argument) for argument in (*arguments, *flags)])
