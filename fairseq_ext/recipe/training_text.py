"""The text that a split trains on, for making a tokenizer and a dictionary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from fairseq.data import Dictionary

from fairseq_ext.augment import Augmentation
from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import blocks
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.building.augmenting import changes_of, languages_by_field
from fairseq_ext.recipe.building.chat_cells import passage_texts
from fairseq_ext.recipe.building.comparison import Comparison, has_text
from fairseq_ext.recipe.building.preprocessed import find_prefix
from fairseq_ext.recipe.building.raw_corpus import Original
from fairseq_ext.recipe.building.reading import CorpusText, TextReader
from fairseq_ext.recipe.building.schema import TRANSCRIPT, RecipeCorpus, Schema
from fairseq_ext.recipe.building.slicing import Slicer
from fairseq_ext.recipe.building.tokenizing import spec_of
from fairseq_ext.recipe.functions import preprocessing
from fairseq_ext.recipe.nodes import (
    BinarizedNode,
    FilesNode,
    Node,
    Pair,
    Recipe,
    RecordsNode,
    TaskNode,
    TextNode,
)


@dataclass(frozen=True)
class FieldText:
    """One field of one corpus."""

    node: FilesNode
    pair: Pair | None
    field: str
    #: All of the corpus's fields, file by file: a change may look at the others.
    texts: dict[str, Sequence[Text]]
    #: Marks the rows that the slices and ``not_in`` leave.
    used: np.ndarray
    #: If given, the text is that of the rows which it changes, not the clean text.
    augmentation: Augmentation | None = None

    def blocks(self) -> Iterator[pa.Array]:
        """Yield the rows in use, after ``preprocess``, about a megabyte at a time."""
        with errors_from(self.node.context):
            language = self.node.language_of(self.field, self.pair)
            steps = preprocessing(self.node.preprocess, language)
            for rows, cells in self._numbered_blocks():
                cells = cells.filter(self.used[rows])
                if isinstance(self.node, RecordsNode) and self.node.has_chats:
                    cells = passage_texts(cells, self.node.turns or {})
                for step in steps:
                    cells = pa.array(list(map(step, cells.to_pylist())), cells.type)
                yield cells

    def _numbered_blocks(self) -> Iterator[tuple[np.ndarray, pa.Array]]:
        if self.augmentation is not None:
            for field, rows, cells in self.augmentation.changed_text(self.texts):
                if field == self.field:
                    yield rows, cells
            return
        start = 0
        for cells in (c for text in self.texts[self.field] for c in text.blocks()):
            if start + len(cells) > len(self.used):
                raise ValueError(
                    f"its {self.field} has more lines than its first field, which has "
                    f"{len(self.used):,}. The files need a line for each pair"
                )
            yield start + np.arange(len(cells)), cells
            start += len(cells)

    def identity(self) -> tuple[object, ...]:
        """Return a value that is equal for fields which yield the same tokens."""
        spec, node = spec_of(self.node), self.node
        fields, changes = [self.field], None
        if self.augmentation is not None:
            fields = list(self.texts)
            changes = self.field, repr(node.augment), node.variants
        return (
            repr([(text.file, text.content) for f in fields for text in self.texts[f]]),
            np.packbits(self.used).tobytes(),
            None if spec is None else spec.side(self.field),
            tuple(node.preprocess),
            node.language_of(self.field, self.pair) if node.preprocess else None,
            changes,
            repr(node.turns) if isinstance(node, RecordsNode) else None,
        )


class _TextSchema(Schema):
    """A task's fields before there is a dictionary: enough to compare rows by text."""

    def __init__(self, task_schema: type[Schema]) -> None:
        self.fields, self.reads_audio = task_schema.fields, task_schema.reads_audio
        self.fields_of = task_schema.fields_of  # type: ignore[method-assign]

    def dictionary(self, field: str) -> Dictionary:
        return Dictionary()


class _KeptRows:
    """Applies slices and ``not_in`` to corpora whose rows are just their numbers."""

    def __init__(self, recipe: Recipe, schema: type[Schema], pair: Pair | None) -> None:
        self._recipe, self._schema, self._pair = recipe, schema, pair
        self._splits: dict[str, list[RecipeCorpus]] = {}

    def corpora(self, split: str) -> list[RecipeCorpus]:
        if split not in self._splits:
            reader = TextReader(self._schema, self._pair, split)
            slicer = Slicer(partial(self._open, reader), reader, self._without_held_out)
            self._splits[split] = slicer.corpora(self._recipe.splits[split])
        return self._splits[split]

    def _open(self, reader: TextReader, node: Node) -> RecipeCorpus:
        pair, schema = reader.pair_of(node), self._schema
        text = reader.read(node) if isinstance(node, FilesNode) else CorpusText({})
        texts, clips = text.fields, text.clips
        whole = rows = as_corpus(range(_size(node, texts, reader)))
        if clips is not None:
            rows = whole.without(clips.bad_rows, "bad_rows")
        is_plain_text = len(schema.fields_of(node)) == 1 and not schema.has_labels()
        is_documents = (
            isinstance(node, RecordsNode)
            and node.documents is not False
            and not (node.has_chats or schema.reads_audio)
        )
        return RecipeCorpus(
            rows,
            node,
            pair,
            original=Original(whole, list, texts, clips=clips),
            has_documents=is_plain_text and is_documents,
        )

    def _without_held_out(
        self, corpora: list[RecipeCorpus], node: Node
    ) -> list[RecipeCorpus]:
        splits = [split for split in node.held_out if split in self._recipe.splits]
        held_out = [c for split in splits for c in self.corpora(split) if has_text([c])]
        if not held_out:
            return corpora
        comparison = Comparison(_TextSchema(self._schema), True, node.filter.ignore)
        known, kept = comparison.hashes_by_language(held_out), []
        for corpus in corpora:
            if has_text([corpus]):
                rows = np.flatnonzero(comparison.rows_among(corpus, known))
                corpus = replace(corpus, rows=corpus.rows.without(rows, "not_in"))
            kept.append(corpus)
        return kept


def training_text(
    recipe: Recipe, split: str, schema: type[Schema], pair: Pair | None, seed: int
) -> list[FieldText]:
    """Return a split's text, without the rows that its slices and ``not_in`` hold out.

    Other filters, and ``not_in`` of a split that has no text, need tokens and are not
    applied. ``seed`` draws the augmented rows.
    """
    found = []
    for corpus in _KeptRows(recipe, schema, pair).corpora(split):
        node = corpus.node
        if isinstance(node, TaskNode):
            found += _folder_text(node, split, schema, recipe)
        if not isinstance(node, FilesNode) or corpus.original is None:
            continue
        texts = dict(corpus.original.texts)
        used = _used_rows(corpus, len(corpus.original.rows))
        clean = [FieldText(node, corpus.pair, field, texts, used) for field in texts]
        found += clean
        if node.augment:
            augmentation = _augmentation(node, corpus.pair, seed)
            found += [replace(text, augmentation=augmentation) for text in clean]
    return found


def _folder_text(
    node: TaskNode, split: str, schema: type[Schema], recipe: Recipe
) -> list[FieldText]:
    """Return all the raw text of a folder, if the task keeps any there."""
    with errors_from(node.context):
        parts = schema.folder_text(node, split)
    if not parts:
        return []
    own = TextNode(
        name=node.name, where=node.where, paths=[], tokenizer=recipe.tokenizer
    )
    size = sum(len(cells) for part in parts for cells in part.blocks())
    return [FieldText(own, None, TRANSCRIPT, {TRANSCRIPT: parts}, np.ones(size, bool))]


def each_once(texts: Sequence[FieldText]) -> list[FieldText]:
    """Leave out repeats, such as a file that two directions read."""
    first: dict[tuple[object, ...], FieldText] = {}
    for text in texts:
        first.setdefault(text.identity(), text)
    return list(first.values())


def _size(node: Node, texts: dict[str, Sequence[Text]], reader: TextReader) -> int:
    """Return a corpus's number of rows; 0 if only the task could tell."""
    if texts:
        first_field, *_ = texts.values()
        return sum(len(cells) for text in first_field for cells in text.blocks())
    if isinstance(node, BinarizedNode):
        split = node.split or reader.split_kind
        prefix = find_prefix(node.folder, split, reader.pair_of(node))
        return len(IndexedFile(prefix)) if prefix else 0
    return 0


def _used_rows(corpus: RecipeCorpus, size: int) -> np.ndarray:
    used = np.zeros(size, bool)
    for rows in blocks(0, len(corpus.rows)):
        used[corpus.rows.source_rows(rows)] = True
    return used


def _augmentation(node: FilesNode, pair: Pair | None, seed: int) -> Augmentation:
    with errors_from(node.context):
        return Augmentation(
            changes_of(node),
            variants=node.variants,
            seed=seed,
            languages=languages_by_field(pair),
        )
