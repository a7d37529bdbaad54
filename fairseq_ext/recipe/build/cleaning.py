"""The filters that compare rows with each other: ``unique`` and ``not_in``.

Rows are compared by their text, since two words that a dictionary lacks have one id.
Only if one of the corpora has no text, as a binarized one, are all compared by ids.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.lengths import blocks, longest
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.datasets.select.selection import Selection
from fairseq_ext.formats.row_hashes import (
    HASHES_VERSION,
    combined,
    hash_numbers,
    is_among,
    repeats,
)
from fairseq_ext.recipe.build.raw_corpus import cached_integers, original_rows
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.recipe.nodes.yaml_reader import suggestion
from fairseq_ext.samples.rows import as_rows, token_column

_OTHER_SIDE = {"source": "target", "target": "source"}
_TEXT_ROWS, _FETCHED_ROWS = 1 << 19, 1 << 13


def clean(
    corpora: list[Corpus], node: Node, held_out: Sequence[Corpus], schema: Schema
) -> list[Corpus]:
    """Apply a node's ``unique`` and ``not_in`` to the corpora below it."""
    # A corpus that training never sees must not claim a row from one that it does.
    unused = {n for child in node.children.values() for n in child.switched_off()}
    used = [corpus for corpus in corpora if corpus.node not in unused]
    fields = node.filter.unique
    if fields and used:
        used = unique(used, None if fields is True else fields, schema)
    if held_out and used:
        used = not_in(used, held_out, schema)
    cleaned = iter(used)
    return [c if c.node in unused else next(cleaned) for c in corpora]


def unique(
    corpora: Sequence[Corpus], fields: Sequence[str] | None, schema: Schema
) -> list[Corpus]:
    """Keep the first of the rows that are equal in ``fields``; by default, in all."""
    known = [*schema.fields, *["label"] * type(schema).has_labels()]
    for field in fields or ():
        if field not in known:
            raise ValueError(
                f"`unique`: this task has no field `{field}`. "
                + suggestion(field, known)
            )
    by_text = _all_have_text(corpora)

    def find() -> np.ndarray:
        hashes = (
            combined(list(found.values()))
            for corpus in corpora
            for found in _hashes(corpus, fields or known, by_text)
        )
        return repeats(hashes, sum(len(corpus.rows) for corpus in corpora))

    return _without(corpora, "unique", [fields], corpora, find, schema)


def not_in(
    corpora: Sequence[Corpus], held_out: Sequence[Corpus], schema: Schema
) -> list[Corpus]:
    """Drop the rows of which any text field is that of a held-out row."""
    compared = [*corpora, *held_out]
    by_text = _all_have_text(compared)

    def find() -> np.ndarray:
        theirs = [h for c in held_out for h in _hashes(c, schema.fields, by_text)]
        empty = np.empty((0, 2), np.uint64)
        known = {
            field: np.concatenate([empty, *(h.get(field, empty) for h in theirs)])
            for field in schema.fields
        }
        marks = [
            np.any([is_among(found[field], known[field]) for field in found], axis=0)
            for corpus in corpora
            for found in _hashes(corpus, schema.fields, by_text)
        ]
        return np.concatenate([np.empty(0, bool), *marks])

    return _without(corpora, "not_in", [len(corpora)], compared, find, schema)


def _all_have_text(corpora: Sequence[Corpus]) -> bool:
    for corpus in corpora:
        if corpus.rows.traits.rows_vary:
            raise ValueError(
                f"`unique` and `not_in` need rows that stay the same, but those of "
                f"{corpus.node.name!r} are new in each epoch. Put the filter on the "
                "other corpora"
            )
    return all(corpus.original and corpus.original.texts for corpus in corpora)


def _hashes(
    corpus: Corpus, fields: Sequence[str], by_text: bool
) -> Iterator[dict[str, np.ndarray]]:
    """Yield, for each block of rows, the hashes of those fields that the corpus has."""
    original = corpus.original
    is_swapped = corpus.is_swapped if original else False
    names = {field: _OTHER_SIDE[field] if is_swapped else field for field in fields}
    texts = original.hashes if original and by_text else {}
    is_fetched = not texts or "label" in fields
    for rows in blocks(
        0, len(corpus.rows), _FETCHED_ROWS if is_fetched else _TEXT_ROWS
    ):
        rows = original_rows(corpus.rows, rows) if original else rows
        samples = None
        if is_fetched:
            samples = as_rows((original or corpus).rows.fetch(rows, 1))
        found = {}
        for field, name in names.items():
            if name in texts:
                found[field] = texts[name].take(rows)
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


def _without(
    corpora: Sequence[Corpus],
    reason: str,
    settings: object,
    compared: Sequence[Corpus],
    find: Callable[[], np.ndarray],
    schema: Schema,
) -> list[Corpus]:
    """Drop the rows that ``find`` marks in the corpora, laid end to end."""
    keys = [c.original and (c.original.key(c.rows), c.is_swapped) for c in compared]
    key = digest(HASHES_VERSION, reason, settings, keys) if all(keys) else None
    files = [file for corpus in compared for file in corpus.files]
    dropped = cached_integers(key, lambda: np.flatnonzero(find()), files)
    starts = offsets_of([len(corpus.rows) for corpus in corpora])
    parts, kept = np.split(dropped, dropped.searchsorted(starts[1:-1])), []
    for corpus, part, start in zip(corpora, parts, starts, strict=False):
        part = part - start if start else part
        if schema.break_mode == "complete_doc" and not corpus.has_documents:
            # A blank line ends a document, however many there have been before.
            part = part[longest(corpus.rows.max_lengths(part)) > 1]
        rows = Selection(corpus.rows, part, reason) if len(part) else corpus.rows
        kept.append(dataclasses.replace(corpus, rows=rows))
    return kept
