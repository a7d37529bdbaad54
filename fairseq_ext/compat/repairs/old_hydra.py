"""Lets hydra 1.0, which fairseq pins, run on newer versions of Python."""

import pkgutil
import traceback
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import FileFinder
from types import SimpleNamespace, TracebackType
from typing import Any

from ..overlay import overlay
from ..source import mentions

_PLUGINS = "hydra.core.plugins"


def restore_find_module() -> bool:
    """Let hydra find its own plug-ins on Python 3.12.

    Plugins._scan_all_plugins, which runs whenever fairseq parses options, calls
    ``find_module`` on import finders. Python 3.12 removed that method.
    """
    if hasattr(FileFinder, "find_module") or not mentions(_PLUGINS, ".find_module("):
        return False
    overlay(_PLUGINS, "pkgutil", walk_packages=_walk_packages)
    return True


def _walk_packages(
    *args: Any, **kwargs: Any
) -> Iterator[tuple[SimpleNamespace, str, bool]]:
    loader = SimpleNamespace(load_module=import_module)
    finder = SimpleNamespace(find_module=lambda name: loader)
    for module in pkgutil.walk_packages(*args, **kwargs):
        yield finder, module.name, module.ispkg


def report_errors() -> bool:
    """Let fairseq-hydra-train print an error, and not a TypeError of hydra's.

    run_and_report passes ``etype=`` to ``traceback.print_exception``, which lost that
    argument's name in Python 3.10.
    """
    if not mentions("hydra._internal.utils", "print_exception(etype="):
        return False
    from hydra._internal import utils

    def print_exception(
        etype: type[BaseException] | None, value: BaseException, tb: TracebackType
    ) -> None:
        traceback.print_exception(etype, value, tb)

    utils.print_exception = print_exception
    return True
