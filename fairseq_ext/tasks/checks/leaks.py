"""Counting the held-out rows that occur in training, whole or in part.

``not_in`` drops a row that shares any one text. That is too strict a reason to stop a
run: a source may well be trained with another target.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.formats.row_hashes import HASHES_VERSION, combined, is_among
from fairseq_ext.recipe.building.comparison import (
    Comparison,
    Hashes,
    has_text,
    together,
)
from fairseq_ext.recipe.building.raw_corpus import cached_integers
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema


class Leak(NamedTuple):
    """Of one held-out corpus's rows that are not blank, how many training has."""

    leaked: int
    rows: int


def is_comparable(corpus: RecipeCorpus, schema: Schema) -> bool:
    """Say whether a corpus has fixed rows of text or clips, unlike a stream."""
    if schema.reads_audio:
        return corpus.clips is not None
    has_fields = bool(schema.fields) and bool(corpus.pair or not corpus.is_finished)
    is_readable = corpus.rows.supports_fetch_outside_dataloader
    return has_fields and is_readable and not corpus.rows.traits.rows_vary


def find_leaks(
    training: Sequence[RecipeCorpus], held_out: Sequence[RecipeCorpus], schema: Schema
) -> list[Leak]:
    """Count each held-out corpus's whole rows. The counts are kept in the cache."""
    training = _each_once(training)
    compared = [*training, *held_out]
    identities = list(map(_identity, compared))
    key = digest(HASHES_VERSION, "whole rows", len(training), identities)

    def count() -> np.ndarray:
        leaks = _count(training, held_out, schema, (), is_whole=True)
        return np.array(leaks, np.int64).ravel()

    files = [file for corpus in compared for file in corpus.files]
    counts = cached_integers(key, count, files).reshape(-1, 2)
    return [Leak(*both) for both in counts.tolist()]


def count_shared(
    training: Sequence[RecipeCorpus],
    held_out: Sequence[RecipeCorpus],
    schema: Schema,
    ignore: Sequence[str],
) -> int:
    """Count the held-out rows for which ``not_in`` would drop a row of training."""
    leaks = _count(_each_once(training), held_out, schema, ignore, is_whole=False)
    return sum(leak.leaked for leak in leaks)


def _each_once(corpora: Sequence[RecipeCorpus]) -> list[RecipeCorpus]:
    """A corpus that a mix lists many times is read once."""
    return list({(c.rows, c.pair): c for c in corpora}.values())


def _identity(corpus: RecipeCorpus) -> list[object]:
    """Return a value that changes with a corpus's rows."""
    layout = [corpus.pair, corpus.has_documents]
    if corpus.original:
        return [corpus.original.key(corpus.rows), *layout]
    # A corpus that code makes is known as a saved position knows it.
    return [corpus.node.describe(), len(corpus.rows), corpus.rows.checksum(1), *layout]


def _count(
    training: Sequence[RecipeCorpus],
    held_out: Sequence[RecipeCorpus],
    schema: Schema,
    ignore: Sequence[str],
    *,
    is_whole: bool,
) -> list[Leak]:
    """Count the rows that training has whole, or else those that share any text."""
    leaked, filled = ([np.zeros(len(c.rows), bool) for c in held_out] for _ in range(2))
    # Two corpora are compared by their text if both have any, or else by their ids.
    # `not_in` takes the held-out corpora as one.
    are_text = [has_text([c] if is_whole else held_out) for c in held_out]
    for trained_text, held_text in itertools.product((True, False), repeat=2):
        group = [c for c in training if has_text([c]) == trained_text]
        numbers = [n for n, is_text in enumerate(are_text) if is_text == held_text]
        if not (group and numbers):
            continue
        comparison = Comparison(schema, trained_text and held_text, ignore)
        hashes_of = partial(_whole_rows if is_whole else _texts, comparison)
        wanted = {n: together(hashes_of(held_out[n])) for n in numbers}
        known = together(wanted.values()).hashes
        parts = (hashes for corpus in group for hashes, _ in hashes_of(corpus))
        matches = [np.unique(part[is_among(part, known)], axis=0) for part in parts]
        seen = np.concatenate([known[:0], *matches])
        for n, (hashes, rows) in wanted.items():
            total = np.bincount(rows, minlength=len(leaked[n]))
            found = np.bincount(rows[is_among(hashes, seen)], minlength=len(total))
            # A document has a hash of its own and one for each line. The lines will do.
            leaked[n] |= found >= (np.maximum(total - 1, 1) if is_whole else 1)
            filled[n] |= total > 0
    return [
        Leak(int(is_leaked.sum()), int(is_filled.sum()))
        for is_leaked, is_filled in zip(leaked, filled, strict=True)
    ]


def _texts(comparison: Comparison, corpus: RecipeCorpus) -> Iterator[Hashes]:
    """Blank text is no leak."""
    return comparison.passages(corpus, blank=False)


def _whole_rows(comparison: Comparison, corpus: RecipeCorpus) -> Iterator[Hashes]:
    """Yield the hashes of the rows that are not blank, and of documents' lines."""
    schema, start = comparison.schema, 0
    fields = schema.fields_of(corpus.node)
    if corpus.has_documents or schema.reads_audio:
        yield from _texts(comparison, corpus)
        return
    compared = [*fields, "label"] if schema.has_labels() else fields
    for found in comparison.field_hashes(corpus, compared):
        own = list(found.values())
        # A sum is the same in either direction.
        hashes = np.sum(own, axis=0) if corpus.pair else combined(own)
        is_blank = [comparison.is_blank(found[f]) for f in fields if f in found]
        filled = np.flatnonzero(~np.all(is_blank, axis=0))
        yield Hashes(hashes[filled], start + filled)
        start += len(hashes)
