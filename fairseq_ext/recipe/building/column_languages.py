"""Checking that no column of a table is given to the other language of its pair."""

from __future__ import annotations

import re

from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.recipe.nodes import Pair


def check_column_languages(table: RecordDataset, pair: Pair) -> None:
    """Raise if the source's column is named for the target's language, or the reverse.

    The model would learn the opposite direction under this one's tags and dictionaries.
    """
    for field, (own, other) in ("source", pair), ("target", pair[::-1]):
        if field not in table.fields:
            continue
        for file, name in table.column_names(field).items():
            if _names_language(name, other) and not _names_language(name, own):
                raise ValueError(
                    f"the direction is {'-'.join(pair)}, so `{field}` must be in "
                    f"{own}, but its column in {file} is named {name!r}. Exchange the "
                    "columns in `fields`, or give the corpus "
                    f"`pair: {pair[1]}-{pair[0]}`"
                )


def _names_language(column: str, language: str) -> bool:
    """Say whether a name is like ``de``, ``de-DE``, ``text_de`` or ``a.de.text``."""
    code = _words(language)
    return any(
        code in (words[: len(code)], words[-len(code) :])
        for words in map(_words, column.split("."))
    )


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
