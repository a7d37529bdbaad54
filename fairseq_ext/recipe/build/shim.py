"""SHIM: ``Schema(task)``."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary

from fairseq_ext.recipe.build.tokenizing import Tokenizers


class OldInputs:
    pair, seed = None, 1

    def __init__(self, task: Any) -> None:
        self._task, self._tokenizers = task, Tokenizers()

    def bind(self, function: Any) -> Any:
        return partial(function, self._task)

    load_folder = property(lambda self: self._task.ext_load_folder)
    dictionaries = property(lambda self: dictionaries_of(self._task))
    data_folder = property(lambda self: Path(self._task.ext_data_folder))
    recipe = property(lambda self: self._task.ext_recipe)
    tokenizers = property(
        lambda self: getattr(self._task, "ext_tokenizers", None) or self._tokenizers
    )
    one_corpus_batches = property(
        lambda self: getattr(self._task.ext_options, "one_corpus_batches", False)
    )
    records_are_lines = property(
        lambda self: getattr(self._task, "ext_records_are_lines", False)
    )


def dictionaries_of(task: Any) -> dict[str, Dictionary]:
    found = {}
    for side in ("source", "target"):
        try:
            dictionary = getattr(task, f"{side}_dictionary")
        except (NotImplementedError, AttributeError):
            continue
        if isinstance(dictionary, Dictionary):
            found[side] = dictionary
    return found


def tags_of(recipe: Any) -> list[str]:
    return recipe.tags() if recipe else []
