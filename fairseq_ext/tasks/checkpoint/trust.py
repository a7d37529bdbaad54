"""The functions that a checkpoint names, which run only if the user allows it."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import Function, Node, Recipe
from fairseq_ext.recipe.nodes.contents import values_in
from fairseq_ext.tasks.checkpoint import stored_text

TRUST_SWITCH = "FAIRSEQ_EXT_TRUST_CHECKPOINT"
#: The value of the switch that also accepts a module that has changed since training.
_EDITED = "edited"


def is_trusted() -> bool:
    return os.environ.get(TRUST_SWITCH, "").lower() not in ("", "0", "false", "no")


def check_split(root: Node, recipe: Recipe) -> None:
    """Raise if a split would run code, in a recipe that only a checkpoint has named."""
    reads_others = any(node.held_out for node in root.walk())
    function = next(values_in(recipe if reads_others else root, Function), None)
    if function and not is_trusted():
        raise ValueError(
            f"the checkpoint names the recipe {recipe.path}, which would run "
            f"{function.name}. If you trust that recipe, give it with --recipe, or set "
            f"{TRUST_SWITCH}=1"
        )


@dataclasses.dataclass(frozen=True)
class _Refused:
    """Stands in for a function that may not run. The rest of the model still works."""

    reason: str

    def __call__(self, line: str) -> NoReturn:
        raise ImportError(self.reason)


@dataclasses.dataclass(frozen=True)
class Functions:
    """Finds the functions that a checkpoint names.

    Attributes:
        given: Those of the recipe that the user gave, by name. They need no switch.
    """

    data_folder: Path
    given: Mapping[str, Function]

    def find(self, stored: stored_text.Packed) -> Callable[..., Any]:
        try:
            return self._imported(stored)
        except ImportError as error:
            return _Refused(f"this model cuts text with {stored['$function']}, {error}")

    def _imported(self, stored: stored_text.Packed) -> Callable[..., Any]:
        name = stored["$function"]
        advice = f"Put its module in {self.data_folder}, or on PYTHONPATH"
        if name not in self.given and not is_trusted():
            raise ImportError(
                f"and a checkpoint runs no code unless you allow it. {advice}, and set "
                f"{TRUST_SWITCH}=1; or give a --recipe that names the function"
            )
        try:
            function = resolve(self.given.get(name) or self._place_of(stored))
        except ImportError as error:
            raise ImportError(
                f"which cannot be loaded: {error.__cause__ or error}. {advice}"
            ) from error
        trained = stored_text.without_code(stored).get("hash")
        file = getattr(sys.modules[name.partition(":")[0]], "__file__", None)
        is_checked = trained and os.environ.get(TRUST_SWITCH) != _EDITED
        source = Path(file).read_bytes() if is_checked and file else None
        if source is not None and stored_text.hash_of_module(source) != trained:
            raise ImportError(
                f"but {file} has changed since training. Restore it; or, if the "
                f"function still gives the same text, set {TRUST_SWITCH}={_EDITED}"
            )
        return function

    def _place_of(self, stored: stored_text.Packed) -> Function:
        name = stored["$function"]
        if stored.get("files"):  # A card of version 1 holds a copy of the module.
            return Function(name, stored_text.extracted(stored))
        if stored_text.module_in(self.data_folder, name):
            return Function(name, self.data_folder)
        return Function(name, Path(stored["folder"]))
