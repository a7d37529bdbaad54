"""Hashing a corpus's rows, so that cleaning and the preview can compare them.

Rows are compared by their text where they have any, since two words that a dictionary
lacks have one id. Otherwise they are compared by their token ids.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.lengths import blocks
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.corpus.routed import Wrapper
from fairseq_ext.corpus.steps import Transformed
from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.select.selection import Selection
from fairseq_ext.datasets.subset import SubsetDataset
from fairseq_ext.formats.row_hashes import (
    BLANK,
    LineHashes,
    TextHashes,
    hash_numbers,
    is_among,
)
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.build.raw_corpus import original_rows
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.samples.rows import as_rows, token_column
from fairseq_ext.transforms import Swap

_OTHER_SIDE = {"source": "target", "target": "source"}
#: The rows of a block, where their hashes are stored and where they are fetched.
_TEXT_ROWS, _FETCHED_ROWS = 1 << 19, 1 << 13

#: Hashes of texts by language. A task without languages has its fields' names instead.
ByLanguage = dict[str, np.ndarray]


class Passages(NamedTuple):
    """Texts in one language from a block of rows: a field, or its documents' lines."""

    language: str
    hashes: np.ndarray
    #: The row of each text, counted from the start of the corpus.
    rows: np.ndarray


def texts_of(corpus: Corpus) -> Mapping[str, Sequence[Text]]:
    """Return the text of each field, if the corpus was tokenised from any."""
    return corpus.original.texts if corpus.original else {}


def has_text(corpora: Iterable[Corpus]) -> bool:
    return all(map(texts_of, corpora))


def has_lines(corpus: Corpus) -> bool:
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
        self, corpus: Corpus, fields: Sequence[str]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield, for each block of rows, the hashes of the fields that it has."""
        source = _BeforeMaps(corpus)
        names = {f: _OTHER_SIDE[f] if source.is_swapped else f for f in fields}
        texts = texts_of(corpus) if self.by_text else {}
        stored = {
            name: TextHashes(texts[name], self.ignore)
            for name in names.values()
            if name in texts
        }
        is_fetched = not texts or "label" in fields
        size = _FETCHED_ROWS if is_fetched else _TEXT_ROWS
        for block in blocks(0, len(corpus.rows), size):
            rows = source.indices(block)
            samples = as_rows(source.rows.fetch(rows, 1)) if is_fetched else None
            found = {}
            for field, name in names.items():
                if name in stored:
                    found[field] = stored[name].take(rows)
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

    def passages(self, corpus: Corpus) -> Iterator[Passages]:
        """Yield every text of a corpus that can be held out."""
        fields, start = self.schema.fields_of(corpus.node), 0
        for found in self.field_hashes(corpus, fields):
            rows = start + np.arange(len(next(iter(found.values()))))
            start += len(rows)
            for field, hashes in found.items():
                yield Passages(self._language(corpus, field), hashes, rows)
        if has_lines(corpus):
            for field in texts_of(corpus):
                yield from self._lines(corpus, field)

    def _language(self, corpus: Corpus, field: str) -> str:
        if corpus.pair:
            return corpus.pair[field == "target"]
        # A language model's prompts, responses and plain text are all one language.
        return field if len(self.schema.fields) > 1 else self.schema.fields[0]

    def _lines(self, corpus: Corpus, field: str) -> Iterator[Passages]:
        source, texts = _BeforeMaps(corpus), texts_of(corpus)[field]
        stored = LineHashes(texts, self.ignore) if self.by_text else None
        eos = self.schema.dictionary(field).eos()
        for block in blocks(0, len(corpus.rows), _FETCHED_ROWS):
            rows = source.indices(block)
            if stored:
                hashes, owners = stored.take(rows)
            else:
                tokens = token_column(as_rows(source.rows.fetch(rows, 1)), field)
                hashes, owners = _hash_token_lines(tokens, eos)
            yield Passages(self._language(corpus, field), hashes, block[owners])

    def hashes_by_language(self, corpora: Iterable[Corpus]) -> ByLanguage:
        """Return the hashes of all the corpora's texts, which must fit in memory."""
        parts = defaultdict(list)
        for corpus in corpora:
            for language, hashes, _ in self.passages(corpus):
                parts[language].append(hashes)
        return {language: np.concatenate(own) for language, own in parts.items()}

    def rows_among(self, corpus: Corpus, known: ByLanguage) -> np.ndarray:
        """Mark each row that has a text which is ``known`` in the text's language."""
        marks = np.zeros(len(corpus.rows), bool)
        for language, hashes, rows in self.passages(corpus):
            if language in known:
                marks[rows[is_among(hashes, known[language])]] = True
        return marks

    def shared(self, corpora: Iterable[Corpus], known: ByLanguage) -> ByLanguage:
        """Return the ``known`` hashes that the corpora have too, but for blank text."""
        is_seen = {name: np.zeros(len(hashes), bool) for name, hashes in known.items()}
        eos = self.schema.dictionary(self.schema.fields[0]).eos()
        blank = BLANK if self.by_text else hash_numbers(np.array([eos]), np.array([1]))
        # A corpus that a mix lists many times is read once.
        for corpus in {(c.rows, c.pair): c for c in corpora}.values():
            for language, hashes, _ in self.passages(corpus):
                matches = hashes[is_among(hashes, known.get(language, hashes[:0]))]
                matches = matches[~is_among(matches, blank)]
                if len(matches):
                    is_seen[language] |= is_among(known[language], matches)
        return {language: known[language][is_seen[language]] for language in known}


class _BeforeMaps:
    """A corpus's rows as they were before its maps, which would hide their text.

    A corpus that is not read from files keeps the maps that run the user's code, since
    those may be what gives it the task's fields.

    Attributes:
        rows: All the rows, also those that a slice or filter has removed since.
        is_swapped: Whether the maps exchange the source and the target.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self.rows, self.is_swapped = corpus, corpus.rows, False
        self._wrappers: list[Wrapper] = []
        if corpus.original:
            self.rows, self.is_swapped = corpus.original.rows, corpus.is_swapped
            return
        while isinstance(view := self.rows, Wrapper) and _is_built_in_step(view):
            if isinstance(view, Transformed) and isinstance(view.transform, Swap):
                self.is_swapped = not self.is_swapped
            self._wrappers.append(view)
            self.rows = view.inner

    def indices(self, block: np.ndarray) -> np.ndarray:
        """Return where some rows of the corpus are in ``rows``."""
        if self._corpus.original:
            return original_rows(self._corpus.rows, block)
        for wrapper in self._wrappers:
            block = wrapper.route(block, 1)[1]
        return block


def _is_built_in_step(view: Wrapper) -> bool:
    if isinstance(view, Transformed):
        return not view.transform.runs_user_code
    if isinstance(view, Facade):
        return view.commutes
    return isinstance(view, (Selection, SubsetDataset))


def _hash_token_lines(documents: Ragged, eos: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the lines that are not blank, and each one's document."""
    tokens = documents.flat()
    ends = np.flatnonzero(tokens == eos) + 1
    lengths = np.diff(ends, prepend=0)
    owners = offsets_of(documents.lengths).searchsorted(ends) - 1
    return hash_numbers(tokens, lengths)[lengths > 1], owners[lengths > 1]
