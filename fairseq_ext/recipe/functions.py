"""Finding and calling the functions that a recipe names."""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from fairseq_ext.augment import CHANGES
from fairseq_ext.augment.every_row import EveryRow
from fairseq_ext.recipe.nodes import Function

#: For each module that was imported from beside a recipe, that recipe's folder.
_local_modules: dict[str, str] = {}


def resolve(function: Function) -> Callable[..., Any]:
    """Import ``module:function``: from beside the recipe, else as Python would."""
    module_name, _, attribute = function.name.partition(":")
    package, folder = module_name.partition(".")[0], str(function.folder)
    importlib.invalidate_caches()
    spec = importlib.machinery.PathFinder.find_spec(package, [folder])
    if spec is not None:
        if _local_modules.setdefault(package, folder) != folder:
            for name in [n for n in sys.modules if n.partition(".")[0] == package]:
                del sys.modules[name]  # Another recipe's module of the same name.
            _local_modules[package] = folder
        loaded = getattr(sys.modules.get(package), "__file__", None)
        if loaded and spec.origin and not os.path.samefile(loaded, spec.origin):
            del _local_modules[package]
            raise ImportError(f"{spec.origin} has the name of {loaded}. Rename it")
        # The folder stays on the path, since spawned workers import the module again.
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    try:
        module = importlib.import_module(module_name)
        found = reduce(getattr, attribute.split("."), module)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"cannot load {function.name}: {error}. Put the module beside the recipe, "
            "or on PYTHONPATH"
        ) from error
    if not callable(found):
        raise TypeError(f"{function.name} is not a function")
    return found


def preprocessing(
    steps: Sequence[Function | str], language: str | None
) -> list[Callable[[str], str]]:
    """Return the functions of ``preprocess``, for text in ``language``."""
    return [
        EveryRow(CHANGES[step], language) if isinstance(step, str) else resolve(step)
        for step in steps
    ]


def arguments(args: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return ``args:`` as positional and keyword arguments."""
    if args is None or isinstance(args, Mapping):
        return [], dict(args or {})
    return args if isinstance(args, list) else [args], {}
