"""Counting the held-out rows that occur whole in training.

``not_in`` drops a row that shares any one text. That is too strict a reason to stop a
run: a source may well be trained with another target.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.row_hashes import (
    BLANK,
    HASHES_VERSION,
    combined,
    hash_numbers,
    is_among,
)
from fairseq_ext.recipe.building.comparison import Comparison, has_text
from fairseq_ext.recipe.building.raw_corpus import cached_integers
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema


class Leak(NamedTuple):
    """Of one held-out corpus's rows that are not blank, how many training has."""

    leaked: int
    rows: int


class _Hashes(NamedTuple):
    """The hashes of some whole rows, or of their lines, and the row of each."""

    hashes: np.ndarray
    rows: np.ndarray


def is_comparable(corpus: RecipeCorpus, schema: Schema) -> bool:
    """Say whether a corpus has fixed rows of text, unlike a stream or audio."""
    has_fields = bool(schema.fields) and bool(corpus.pair or not corpus.is_finished)
    is_readable = corpus.rows.supports_fetch_outside_dataloader
    return has_fields and is_readable and not corpus.rows.traits.rows_vary


def find_leaks(
    training: Sequence[RecipeCorpus], held_out: Sequence[RecipeCorpus], schema: Schema
) -> list[Leak]:
    """Return the count for each held-out corpus. It is kept in the cache."""
    # A corpus that a mix lists many times is read once.
    training = list({(c.rows, c.pair): c for c in training}.values())
    compared = [*training, *held_out]
    identities = list(map(_identity, compared))
    key = digest(HASHES_VERSION, "whole rows", len(training), identities)

    def count() -> np.ndarray:
        return np.array(_count(training, held_out, schema), np.int64).ravel()

    files = [file for corpus in compared for file in corpus.files]
    counts = cached_integers(key, count, files).reshape(-1, 2)
    return [Leak(*both) for both in counts.tolist()]


def _identity(corpus: RecipeCorpus) -> list[object]:
    """Return a value that changes with a corpus's rows."""
    layout = [corpus.pair, corpus.has_documents]
    if corpus.original:
        return [corpus.original.key(corpus.rows), *layout]
    # A corpus that code makes is known as a saved position knows it.
    return [corpus.node.describe(), len(corpus.rows), corpus.rows.checksum(1), *layout]


def _count(
    training: Sequence[RecipeCorpus], held_out: Sequence[RecipeCorpus], schema: Schema
) -> list[Leak]:
    leaked = [np.zeros(len(corpus.rows), bool) for corpus in held_out]
    filled = [np.zeros(len(corpus.rows), bool) for corpus in held_out]
    # Two corpora are compared by their text if both have any, or else by their ids.
    for trained_text, held_text in itertools.product((True, False), repeat=2):
        group = [c for c in training if has_text([c]) == trained_text]
        own = {n: c for n, c in enumerate(held_out) if has_text([c]) == held_text}
        if group and own:
            comparison = Comparison(schema, trained_text and held_text)
            marks = _compare(comparison, group, list(own.values()))
            for number, (is_leaked, is_filled) in zip(own, marks, strict=True):
                leaked[number] |= is_leaked
                filled[number] |= is_filled
    return [
        Leak(int(is_leaked.sum()), int(is_filled.sum()))
        for is_leaked, is_filled in zip(leaked, filled, strict=True)
    ]


def _compare(
    comparison: Comparison,
    training: Sequence[RecipeCorpus],
    held_out: Sequence[RecipeCorpus],
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Mark, in each held-out corpus, the leaked rows and those that are not blank."""
    wanted = [_together(_whole_rows(comparison, corpus)) for corpus in held_out]
    known = np.concatenate([own.hashes for own in wanted])
    matches = [BLANK[:0]]
    for corpus in training:
        for hashes, _ in _whole_rows(comparison, corpus):
            matches.append(np.unique(hashes[is_among(hashes, known)], axis=0))
    is_seen = is_among(known, np.concatenate(matches))
    starts = offsets_of([len(own.rows) for own in wanted])
    for corpus, own, seen in zip(
        held_out, wanted, np.split(is_seen, starts[1:-1]), strict=True
    ):
        total = np.bincount(own.rows, minlength=len(corpus.rows))
        found = np.bincount(own.rows[seen], minlength=len(corpus.rows))
        # A document has a hash of its own and one for each line. Its lines are enough.
        yield found >= np.maximum(total - 1, 1), total > 0


def _together(parts: Iterator[_Hashes]) -> _Hashes:
    hashes, rows = zip(_Hashes(BLANK[:0], np.empty(0, np.int64)), *parts, strict=True)
    return _Hashes(np.concatenate(hashes), np.concatenate(rows))


def _whole_rows(comparison: Comparison, corpus: RecipeCorpus) -> Iterator[_Hashes]:
    """Yield the hashes of the rows that are not blank, and of documents' lines."""
    schema, start = comparison.schema, 0
    fields = schema.fields_of(corpus.node)
    eos = schema.dictionary(fields[0]).eos()
    blank = (
        BLANK if comparison.by_text else hash_numbers(np.array([eos]), np.array([1]))
    )
    if corpus.has_documents:
        for _, hashes, rows in comparison.passages(corpus):
            is_filled = ~is_among(hashes, blank)
            yield _Hashes(hashes[is_filled], rows[is_filled])
        return
    compared = [*fields, "label"] if schema.has_labels() else fields
    for found in comparison.field_hashes(corpus, compared):
        own = list(found.values())
        # A sum is the same in either direction.
        hashes = np.sum(own, axis=0) if corpus.pair else combined(own)
        is_blank = [is_among(found[f], blank) for f in fields if f in found]
        filled = np.flatnonzero(~np.all(is_blank, axis=0))
        yield _Hashes(hashes[filled], start + filled)
        start += len(hashes)
