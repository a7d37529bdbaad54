"""Rows for the languages and tags that a recipe has and the model lacks."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

import numpy as np

from fairseq_ext.adopt.embeddings import Vocabulary
from fairseq_ext.recipe.nodes import Pair, Recipe
from fairseq_ext.recipe.tags import languages_of, spellings, spelt
from fairseq_ext.tasks.text.tagging import language_named


class Additions:
    """The language tags and other tags that a recipe needs in a dictionary.

    Args:
        like: From a new language or tag to the existing one whose embedding it copies.
    """

    def __init__(self, recipe: Recipe, pair: Pair | None, like: dict[str, str]) -> None:
        self._layout, self._like = recipe.language_tags, like
        self._languages = languages_of(recipe, pair) if pair and self._layout else []
        self._tags = recipe.tags()
        for name in like.keys() - {*self._languages, *self._tags}:
            raise ValueError(
                f"--like {name}={like[name]}: the recipe has no language or tag "
                f"{name}. The new one comes first, as in --like gsw=de"
            )

    def symbols(self, vocabulary: Vocabulary) -> dict[str, str]:
        """Return each language and tag, with the symbol that stands for it."""
        dictionary, style = vocabulary.dictionary, self._layout
        # A new language's tag has the same brackets as the model's, in any layout.
        sample = next(
            (spelt(name, style, dictionary) for name in languages_in(vocabulary)), ""
        )
        found = {name: spelt(name, style, dictionary) for name in self._languages}
        for name, symbol in found.items():
            if sample in dictionary and symbol not in dictionary:
                found[name] = spellings(name)[sample.startswith("[")]
        return found | {tag: tag for tag in self._tags}

    def add_to(self, vocabulary: Vocabulary) -> Iterator[str]:
        """Add the missing symbols, and yield a message for each."""
        dictionary, size = vocabulary.dictionary, len(vocabulary.dictionary)
        languages = languages_in(vocabulary)
        for name, symbol in self.symbols(vocabulary).items():
            if symbol in dictionary:
                if name in self._like:
                    yield f"{symbol} is the model's own, so --like leaves it as it is"
                continue
            if name in self._like:
                rows, start = self._related(name, vocabulary, size), self._like[name]
            elif name in self._languages and languages:
                rows, start = list(languages.values()), "the mean of the languages"
                if near := _nearest(name, languages):
                    start += f". If you meant {near}, spell it so in the recipe"
            else:
                rows, start = list(range(size)), "the mean of all rows"
            vocabulary.add(symbol, np.array(rows))
            yield f"{symbol} is new, and starts as {start}"

    def _related(self, name: str, vocabulary: Vocabulary, size: int) -> list[int]:
        """Return the row that ``--like`` names, among the first ``size``."""
        old, indices = self._like[name], vocabulary.dictionary.indices
        # For a language, "de" means the tag __de__ or [de], never the word "de".
        is_word = name in self._languages and old.isalnum()
        for symbol in spellings(old) if is_word else (*spellings(old), old):
            if indices.get(symbol, size) < size:
                return [indices[symbol]]
        near = _nearest(old, languages_in(vocabulary))
        raise ValueError(
            f"--like {name}={old}: the model has no language or tag {old}"
            + (f". Did you mean {near}?" if near else "")
        )


def languages_in(vocabulary: Vocabulary) -> dict[str, int]:
    """Return the languages that a dictionary has tags for, with their ids."""
    found = {}
    for symbol, index in vocabulary.dictionary.indices.items():
        if language := language_named(symbol):
            found[language] = index
    return found


def _nearest(name: str, languages: dict[str, int]) -> str | None:
    """Return the model's languages that ``name`` may be a misspelling of."""
    longer = [other for other in languages if other.lower().startswith(name.lower())]
    near = longer or difflib.get_close_matches(name, languages, cutoff=0.8)
    return " or ".join(near[:3]) or None
