"""Changes a library's names for one module only, and leaves the library as it is."""

import sys
from types import ModuleType
from typing import Any


class Overlay(ModuleType):
    """A library with some of its names added or replaced."""

    def __init__(self, library: ModuleType, names: dict[str, Any]) -> None:
        super().__init__(library.__name__)
        vars(self).update(names, _library=library)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


def overlay(module_name: str, alias: str, **names: Any) -> None:
    """Make ``alias.name`` mean something else inside one imported module.

    Unlike replacing fairseq's functions, this needs no copy of their code, and
    reaches callers that have already imported them by name.

    Args:
        module_name: The fairseq module.
        alias: Its global name for the library, such as ``np``.
        **names: The names to add to the library or replace in it, with their values.
    """
    namespace = vars(sys.modules[module_name])
    namespace[alias] = Overlay(namespace[alias], names)
