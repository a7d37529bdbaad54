"""A change to text as a step of ``preprocess``, which every row goes through."""

from __future__ import annotations

import numpy as np

from fairseq_ext.augment.change import Change, Draw
from fairseq_ext.core.hashing import key_of

_FIELD = "text"


class EveryRow:
    """Applies a change to a line of text, by the rules of its ``language``."""

    def __init__(self, change: type[Change], language: str | None) -> None:
        self._change = change(1)
        # Few capitals in a line of Chinese are no reason to leave them out here.
        self._change.needs_cased_source = False
        self._languages = {_FIELD: language} if language else {}
        self.cache_key = f"{change.name} {language}"

    def __call__(self, line: str) -> str:
        # Typos are drawn by the line's text, as it has no number here.
        draw = Draw(key_of(line), np.zeros(1, np.int64), self._languages)
        return self._change.rewrite({_FIELD: [line]}, draw)[_FIELD][0]
