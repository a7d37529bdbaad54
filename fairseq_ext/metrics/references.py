"""The references of a corpus as its files have them.

fairseq rebuilds a reference from its token ids, and so loses each word that the
dictionary lacks and whatever the tokenizer normalises. sacreBLEU reads the file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.samples.rows import as_rows, token_column

#: A target's ids, without padding, ``<s>``, ``</s>`` and language tags.
Ids = tuple[int, ...]


def content_ids(ids: Iterable[int], dictionary: Dictionary) -> Ids:
    special = dictionary.pad(), dictionary.bos(), dictionary.eos()
    return tuple(number for number in ids if number not in special)


def file_references(
    corpus: RecipeCorpus, dictionary: Dictionary, join: Callable[[str], str]
) -> dict[Ids, list[str]]:
    """Return the text of a corpus's targets by their ids, in the order of its files.

    Going by ids, a row cannot get another's reference, whatever was filtered or mapped.
    A corpus that has no text, or whose text is changed by ``preprocess``, gives none.

    Args:
        join: Turns a line of tokens into text, for files that are tokenised already.
    """
    field, original = "source" if corpus.is_swapped else "target", corpus.original
    is_preprocessed = getattr(corpus.node, "preprocess", None)
    if original is None or field not in original.texts or is_preprocessed:
        return {}
    numbers = np.sort(corpus.rows.source_rows(np.arange(len(corpus.rows))))
    lines = dict(_lines(original.texts[field], np.unique(numbers)))
    tokens = token_column(as_rows(original.rows.fetch(numbers, 1)), field)
    rows = np.split(tokens.flat(), tokens.lengths.cumsum()[:-1])
    found = defaultdict(list)
    for number, row in zip(numbers.tolist(), rows, strict=False):
        ids, words = content_ids(row.tolist(), dictionary), lines[number].split()
        is_tokenised = tuple(map(dictionary.index, words)) == ids
        found[ids].append(join(" ".join(words)) if is_tokenised else lines[number])
    return dict(found)


def _lines(texts: Sequence[Text], numbers: np.ndarray) -> Iterator[tuple[int, str]]:
    """Yield the rows that have these numbers, which are sorted, with each number."""
    start = 0
    for block in (block for text in texts for block in text.blocks()):
        first, last = numbers.searchsorted([start, start + len(block)])
        wanted = numbers[first:last]
        lines = block.take(wanted - start).to_pylist()
        yield from zip(wanted.tolist(), lines, strict=True)
        start += len(block)
