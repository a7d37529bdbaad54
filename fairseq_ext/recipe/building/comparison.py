"""Hashing a corpus's rows, so that cleaning and the preview can compare them.

Rows are compared by their text where they have any, since two words that a dictionary
lacks have one id. Otherwise they are compared by their token ids. A clip of audio is
compared by its file and its stretch of that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import blocks
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.corpus.lineage import NO_ROWS
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.row_hashes import (
    BLANK,
    LineHashes,
    TextHashes,
    hash_numbers,
    is_among,
)
from fairseq_ext.formats.table_clips import AUDIO
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.samples.rows import as_rows, token_column

_OTHER_SIDE = {"source": "target", "target": "source"}
#: The rows of a block, where their hashes are stored and where they are fetched.
_TEXT_ROWS, _FETCHED_ROWS = 1 << 19, 1 << 13


class Hashes(NamedTuple):
    """The hashes of some rows, of their fields or of their documents' lines."""

    hashes: np.ndarray
    #: The row of each, counted from the start of the corpus.
    rows: np.ndarray


def together(parts: Iterable[Hashes]) -> Hashes:
    hashes, rows = zip(Hashes(BLANK[:0], NO_ROWS), *parts, strict=True)
    return Hashes(np.concatenate(hashes), np.concatenate(rows))


def texts_of(corpus: RecipeCorpus) -> Mapping[str, Sequence[Text]]:
    """Return the text of each field, if the corpus was tokenised from any."""
    return corpus.original.texts if corpus.original else {}


def has_text(corpora: Iterable[RecipeCorpus]) -> bool:
    return all(map(texts_of, corpora))


def has_lines(corpus: RecipeCorpus) -> bool:
    """Say whether a corpus has documents of more than one line."""
    texts = (text for files in texts_of(corpus).values() for text in files)
    return corpus.has_documents and any(text.has_line_breaks for text in texts)


@dataclass(frozen=True)
class Comparison:
    """One way to compare rows: by text, overlooking ``ignore``, or else by ids."""

    schema: Schema
    by_text: bool
    ignore: Sequence[str] = ()

    def field_hashes(
        self, corpus: RecipeCorpus, fields: Sequence[str]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield, for each block of rows, the hashes of the fields that it has."""
        source = _compared(corpus, self.by_text)
        names = {f: _OTHER_SIDE[f] if source.is_swapped else f for f in fields}
        texts = texts_of(corpus) if self.by_text else {}
        stored = {
            name: TextHashes(texts[name], self.ignore)
            for name in names.values()
            if name in texts
        }
        is_fetched = "label" in fields or not (texts or list(fields) == [AUDIO])
        size = _FETCHED_ROWS if is_fetched else _TEXT_ROWS
        for block in blocks(0, len(corpus.rows), size):
            rows = corpus.rows.traced(block)[source.depth]
            samples = as_rows(source.rows.fetch(rows, 1)) if is_fetched else None
            found = {}
            for field, name in names.items():
                if name in stored:
                    found[field] = stored[name].take(rows)
                elif name == AUDIO and corpus.clips is not None:
                    found[field] = corpus.clips.identities(rows)
                elif samples is None or name not in samples.columns:
                    continue
                elif name == "label":
                    values = np.asarray(samples.columns[name]).reshape(len(rows), -1)
                    widths = np.full(len(rows), values.shape[1])
                    found[field] = hash_numbers(values.ravel(), widths)
                elif corpus.is_finished and samples[0][name] is None:
                    continue  # A stock test set with no target.
                else:
                    tokens = token_column(samples, name)
                    found[field] = hash_numbers(tokens.flat(), tokens.lengths)
            if not found:
                raise ValueError(
                    f"corpus {corpus.node.name!r} has no field "
                    f"{' or '.join(fields) or 'of text'} to compare rows by"
                )
            yield found

    def passages(self, corpus: RecipeCorpus, *, blank: bool = True) -> Iterator[Hashes]:
        """Yield every text of a corpus that can be held out, hashed with its language.

        Args:
            blank: Whether the texts without a word are among them.
        """
        for field, (hashes, rows) in self._texts(corpus):
            kept = slice(None) if blank else ~self.is_blank(hashes)
            yield Hashes(hashes[kept] + self._language(corpus, field), rows[kept])

    def _texts(self, corpus: RecipeCorpus) -> Iterator[tuple[str, Hashes]]:
        start = 0
        # Two speakers may well say the same words, so only the clip is held out.
        schema = self.schema
        fields = [AUDIO] if schema.reads_audio else schema.fields_of(corpus.node)
        for found in self.field_hashes(corpus, fields):
            rows = start + np.arange(len(next(iter(found.values()))))
            start += len(rows)
            yield from ((field, Hashes(own, rows)) for field, own in found.items())
        for field in texts_of(corpus) if has_lines(corpus) else ():
            yield from ((field, part) for part in self._lines(corpus, field))

    def is_blank(self, hashes: np.ndarray) -> np.ndarray:
        if self.schema.reads_audio:
            return np.zeros(len(hashes), bool)
        eos = self.schema.dictionary(self.schema.fields[0]).eos()
        blank = BLANK if self.by_text else hash_numbers(np.array([eos]), np.array([1]))
        return is_among(hashes, blank)

    def _language(self, corpus: RecipeCorpus, field: str) -> np.uint64:
        """Return a number to add to hashes, which keeps two languages' texts apart."""
        if corpus.pair:
            return np.uint64(key_of(corpus.pair[field == "target"]))
        # A language model's prompts, responses and plain text are all one language.
        return np.uint64(key_of(field) if len(self.schema.fields) > 1 else 0)

    def _lines(self, corpus: RecipeCorpus, field: str) -> Iterator[Hashes]:
        source, texts = _compared(corpus, self.by_text), texts_of(corpus)[field]
        stored = LineHashes(texts, self.ignore) if self.by_text else None
        eos = self.schema.dictionary(field).eos()
        for block in blocks(0, len(corpus.rows), _FETCHED_ROWS):
            rows = corpus.rows.traced(block)[source.depth]
            if stored:
                hashes, owners = stored.take(rows)
            else:
                tokens = token_column(as_rows(source.rows.fetch(rows, 1)), field)
                hashes, owners = _hash_token_lines(tokens, eos)
            yield Hashes(hashes, block[owners])

    def hashes_by_language(self, corpora: Iterable[RecipeCorpus]) -> np.ndarray:
        """Return the hashes of all the corpora's texts, which must fit in memory."""
        return together(part for c in corpora for part in self.passages(c)).hashes

    def rows_among(self, corpus: RecipeCorpus, known: np.ndarray) -> np.ndarray:
        """Mark each row that has a text which is ``known`` in the text's language."""
        marks = np.zeros(len(corpus.rows), bool)
        for hashes, rows in self.passages(corpus):
            marks[rows[is_among(hashes, known)]] = True
        return marks


class _Compared(NamedTuple):
    """A corpus's rows as they were before its maps, which would hide their text."""

    #: All the rows, also those that a slice or filter has removed since.
    rows: DatasetView
    #: How many of the corpus's choices of rows had been made by then.
    depth: int
    #: Whether the maps exchange the source and the target.
    is_swapped: bool


def _compared(corpus: RecipeCorpus, by_text: bool) -> _Compared:
    if (original := corpus.original) is not None:
        unsampled = None if by_text else original.unsampled
        rows = unsampled() if unsampled else original.rows
        return _Compared(rows, 0, corpus.is_swapped)
    # The maps that run a user's code stay, as they may give it the task's fields.
    steps = list(corpus.rows.steps)
    found = _Compared(corpus.rows, len(corpus.rows.rows), is_swapped=False)
    while steps and not steps[-1].transform.runs_user_code:
        step = steps.pop()
        is_swapped = found.is_swapped != step.transform.swaps_sides
        found = _Compared(step.before, step.depth, is_swapped)
    return found


def _hash_token_lines(documents: Ragged, eos: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the lines that are not blank, and each one's document."""
    tokens = documents.flat()
    ends = np.flatnonzero(tokens == eos) + 1
    lengths = np.diff(ends, prepend=0)
    owners = offsets_of(documents.lengths).searchsorted(ends) - 1
    return hash_numbers(tokens, lengths)[lengths > 1], owners[lengths > 1]
