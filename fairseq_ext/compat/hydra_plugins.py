"""Lets hydra find its own plug-ins on Python 3.12.

Plugins._scan_all_plugins (hydra 1.0.7), which runs whenever fairseq parses options,
calls ``find_module`` on import finders. Python 3.12 removed that method.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import FileFinder
from types import SimpleNamespace
from typing import Any

from .overlay import overlay
from .source import mentions

_MODULE = "hydra.core.plugins"


def restore_find_module() -> bool:
    """Hands hydra's scan finders that still have the method."""
    if hasattr(FileFinder, "find_module") or not mentions(_MODULE, ".find_module("):
        return False
    overlay(_MODULE, "pkgutil", walk_packages=_walk_packages)
    return True


def _walk_packages(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, str, bool]]:
    loader = SimpleNamespace(load_module=import_module)
    finder = SimpleNamespace(find_module=lambda name: loader)
    for module in pkgutil.walk_packages(*args, **kwargs):
        yield finder, module.name, module.ispkg
