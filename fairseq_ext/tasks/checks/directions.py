"""Finding a language that goes into several, with no tag to tell the model which."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fairseq_ext.core.lengths import evenly
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import Recipe
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.unknowns import read_tokens

_READ_ROWS = 20
#: A symbol such as ``<2de>``, ``>>deu<<``, ``__de__`` or ``[de_DE]``.
_WRITTEN_AS_TAG = re.compile(r"<.+>|>>.+<<|__.+__|\[.+\]")
#: The marks of back-translation and of noise, which no user's input will have.
_NOT_FOR_DIRECTIONS = ("<bt>", "<mask>")


def untagged_directions(
    corpora: Sequence[RecipeCorpus], recipe: Recipe, schema: TaskSchema, epoch: int
) -> Iterator[str]:
    """Describe each language whose targets no tag tells apart."""
    if recipe.language_tags not in ([], ["source"]):
        return
    by_source: dict[str, list[tuple[str, RecipeCorpus]]] = defaultdict(list)
    for corpus in corpora:
        if corpus.pair:
            by_source[corpus.pair[0]].append((corpus.pair[1], corpus))
    recipe_tags = set(recipe.tags())
    for source, targets in by_source.items():
        if len({target for target, _ in targets}) == 1:
            continue
        first_with: dict[frozenset[str], tuple[str, RecipeCorpus]] = {}
        for target, corpus in targets:
            tags = frozenset(
                symbol
                for symbol in _symbols_of_every_row(corpus, schema, epoch)
                if symbol in recipe_tags or _WRITTEN_AS_TAG.fullmatch(symbol)
                if symbol.lower() not in _NOT_FOR_DIRECTIONS
            )
            other_target, other = first_with.setdefault(tags, (target, corpus))
            if other_target != target:
                yield (
                    f"it trains {source} into both {other_target} and {target}, in "
                    f"the corpora {other.node.name!r} and {corpus.node.name!r}, and no "
                    "tag tells the model which to write. Add `language_tags: [source, "
                    "target]`"
                )
                break


def _symbols_of_every_row(
    corpus: RecipeCorpus, schema: TaskSchema, epoch: int
) -> set[str]:
    """Read some rows, since a tag may come from a map, from code or from the text."""
    symbols: set[str] = set()
    rows = evenly(len(corpus.rows), _READ_ROWS)
    with seeded(0):  # A user's code must not advance the generators that dropout uses.
        for _, dictionary, tokens in read_tokens(schema, corpus.rows, rows, epoch):
            ids = set.intersection(
                *(set(tokens.row(n).tolist()) for n in range(len(rows)))
            )
            symbols |= {dictionary[i] for i in ids if i >= dictionary.nspecial}
    return symbols
