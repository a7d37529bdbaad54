"""Language tags: how they are spelt, and which ones a recipe uses."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from fairseq_ext.recipe.nodes import Pair, Recipe, language_tag
from fairseq_ext.recipe.nodes.maps import TagStep

#: The values of ``language_tags`` that stand for a released model's whole layout.
M2M, MBART = ["m2m"], ["mbart"]


def spellings(language: str) -> tuple[str, str]:
    """Return a language's tag as M2M-100 spells it, and as mBART does."""
    return language_tag(language), f"[{language}]"


def spelt(language: str, layout: Sequence[str], known: Container[str] = ()) -> str:
    """Return a language's tag as ``known`` spells it, or else as the layout does."""
    m2m, mbart = spellings(language)
    usual, other = (mbart, m2m) if layout == MBART else (m2m, mbart)
    return other if other in known and usual not in known else usual


def languages_of(
    recipe: Recipe, pair: Pair, sides: Sequence[int] = (0, 1)
) -> list[str]:
    """Return the languages of sources (side 0), of targets (side 1) or of both."""
    pairs = [pair, *(node.pair or pair for node in recipe.walk())]
    return list(dict.fromkeys(both[side] for both in pairs for side in sides))


def mbart_tags(recipe: Recipe, known: Container[str]) -> list[str]:
    """Return the tags that end the blocks of corpora which have a ``language``."""
    if recipe.language_tags != MBART:
        return []
    languages = dict.fromkeys(node.language for node in recipe.corpora())
    return [spelt(language, MBART, known) for language in languages if language]


def mapped_onto_targets(recipe: Recipe, pair: Pair) -> Iterator[tuple[TagStep, str]]:
    """Yield each language tag that a map puts on a target, with that map."""
    tags = {tag for name in languages_of(recipe, pair) for tag in spellings(name)}
    for step in (step for node in recipe.walk() for step in node.steps):
        if isinstance(step, TagStep) and "target" in step.field:
            yield from ((step, tag) for tag in step.token if tag in tags)
