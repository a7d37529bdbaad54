"""The filters that compare rows with each other, ``unique`` and ``not_in``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.lengths import longest
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.row_hashes import (
    HASHES_VERSION,
    combined,
    repeats,
)
from fairseq_ext.formats.table_clips import AUDIO
from fairseq_ext.recipe.building.comparison import (
    Comparison,
    has_text,
)
from fairseq_ext.recipe.building.raw_corpus import cached_integers
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.recipe.nodes.yaml_reader import suggestion


class HeldOut:
    """The corpora that ``not_in`` names. Every filter that names them shares this."""

    def __init__(self, corpora: Sequence[RecipeCorpus]) -> None:
        self.corpora = corpora
        self._hashes: dict[tuple[bool, tuple[str, ...]], np.ndarray] = {}

    @cached_property
    def key(self) -> str | None:
        return _key_of(self.corpora)

    @cached_property
    def files(self) -> list[Path]:
        return _files_of(self.corpora)

    def hashes(self, comparison: Comparison) -> np.ndarray:
        key = comparison.by_text, tuple(comparison.ignore)
        if key not in self._hashes:
            self._hashes[key] = comparison.hashes_by_language(self.corpora)
        return self._hashes[key]


def clean(
    corpora: list[RecipeCorpus], node: Node, held_out: HeldOut, schema: Schema
) -> list[RecipeCorpus]:
    """Apply a node's ``unique`` and ``not_in`` to the corpora below it."""
    # A corpus that training never sees must not claim a row from one that it does.
    unused = {n for child in node.children.values() for n in child.switched_off()}
    used = [corpus for corpus in corpora if corpus.node not in unused]
    fields, ignore = node.filter.unique, node.filter.ignore
    if fields and used:
        used = _unique(used, None if fields is True else fields, schema, ignore)
    if held_out.corpora and used:
        used = _not_in(used, held_out, schema, ignore)
    cleaned = iter(used)
    return [c if c.node in unused else next(cleaned) for c in corpora]


def _unique(
    corpora: Sequence[RecipeCorpus],
    fields: Sequence[str] | None,
    schema: Schema,
    ignore: Sequence[str],
) -> list[RecipeCorpus]:
    """Keep the first of the rows of one direction that are equal in ``fields``.

    By default they must be equal in all fields.
    """
    filled = [field for corpus in corpora for field in schema.fields_of(corpus.node)]
    known = list(dict.fromkeys([*schema.fields, *filled]))
    if schema.has_labels():
        known.append("label")
    if schema.reads_audio:
        known.insert(0, AUDIO)
    for field in fields or ():
        if field not in known:
            raise ValueError(
                f"`unique`: this task has no field `{field}`. "
                + suggestion(field, known)
            )
    _check_comparable(corpora, ignore, schema)
    comparison = Comparison(schema, has_text(corpora), ignore)
    directions = list(dict.fromkeys(corpus.pair for corpus in corpora))

    def hashes() -> Iterator[np.ndarray]:
        for corpus in corpora:
            # Adding the direction's number keeps equal rows of two directions apart.
            direction = np.uint64(directions.index(corpus.pair))
            for found in comparison.field_hashes(corpus, fields or known):
                yield combined(list(found.values())) + direction

    def find() -> np.ndarray:
        return repeats(hashes(), sum(len(corpus.rows) for corpus in corpora))

    key = _cache_key(["unique", fields, sorted(ignore)], _key_of(corpora))
    return _without(corpora, "unique", key, [], find, schema)


def _not_in(
    corpora: Sequence[RecipeCorpus],
    held_out: HeldOut,
    schema: Schema,
    ignore: Sequence[str],
) -> list[RecipeCorpus]:
    """Drop the rows that have a text which is held out in the same language."""
    _check_comparable([*corpora, *held_out.corpora], ignore, schema)

    def marks(corpus: RecipeCorpus) -> np.ndarray:
        comparison = Comparison(schema, has_text([corpus, *held_out.corpora]), ignore)
        return comparison.rows_among(corpus, held_out.hashes(comparison))

    def find() -> np.ndarray:
        return np.concatenate(list(map(marks, corpora)))

    key = _cache_key(["not_in", sorted(ignore)], _key_of(corpora), held_out.key)
    return _without(corpora, "not_in", key, held_out.files, find, schema)


def _check_comparable(
    corpora: Sequence[RecipeCorpus], ignore: Sequence[str], schema: Schema
) -> None:
    for corpus in corpora:
        if corpus.rows.traits.rows_vary:
            raise ValueError(
                f"`unique` and `not_in` need rows that stay the same, but those of "
                f"{corpus.node.name!r} are new in each epoch. Put the filter on the "
                "other corpora"
            )
        if corpus.clips is None and schema.reads_audio:
            raise ValueError(
                f"`unique` and `not_in` compare clips by their files, but corpus "
                f"{corpus.node.name!r} gives finished samples. Put the filter on the "
                "other corpora"
            )
        if ignore and not has_text([corpus]):
            raise ValueError(
                f"`ignore` needs text, but corpus {corpus.node.name!r} has only token "
                "ids. Give it as `text` or `records`, or remove `ignore`"
            )


def _key_of(corpora: Sequence[RecipeCorpus]) -> str | None:
    """Return a key for the corpora's rows, if all are read from files."""
    rows = [c.original and c.original.key(c.rows) for c in corpora]
    layouts = [(c.pair, c.is_swapped, c.has_documents) for c in corpora]
    return digest(rows, layouts) if all(rows) else None


def _cache_key(settings: object, *rows: str | None) -> str | None:
    return digest(HASHES_VERSION, settings, rows) if all(rows) else None


def _files_of(corpora: Sequence[RecipeCorpus]) -> list[Path]:
    return [file for corpus in corpora for file in corpus.files]


def _without(
    corpora: Sequence[RecipeCorpus],
    reason: str,
    key: str | None,
    other_files: list[Path],
    find: Callable[[], np.ndarray],
    schema: Schema,
) -> list[RecipeCorpus]:
    """Drop the rows that ``find`` marks in the corpora, laid end to end."""
    files = _files_of(corpora) + other_files
    dropped = cached_integers(key, lambda: np.flatnonzero(find()), files)
    starts = offsets_of([len(corpus.rows) for corpus in corpora])
    parts, kept = np.split(dropped, dropped.searchsorted(starts[1:-1])), []
    for corpus, part, start in zip(corpora, parts, starts, strict=False):
        part = part - start if start else part
        if schema.break_mode == "complete_doc" and not corpus.has_documents:
            # Blank lines separate documents, so a repeated or held-out one must stay.
            part = part[longest(corpus.rows.max_lengths(part)) > 1]
        rows = corpus.rows.without(part, reason)
        kept.append(dataclasses.replace(corpus, rows=rows))
    return kept
