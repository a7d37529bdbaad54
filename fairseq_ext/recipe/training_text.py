"""The text that a split trains on, for making a tokenizer and a dictionary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fairseq_ext.augment import Augmentation
from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import blocks
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.build.augmenting import changes_of, languages_by_field
from fairseq_ext.recipe.build.preprocessed import find_prefix
from fairseq_ext.recipe.build.raw_corpus import original_rows
from fairseq_ext.recipe.build.reading import TextReader
from fairseq_ext.recipe.build.schema import Corpus
from fairseq_ext.recipe.build.slicing import Slicer
from fairseq_ext.recipe.build.tokenizing import spec_of
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import BinarizedNode, FilesNode, Node, Pair


@dataclass(frozen=True)
class FieldText:
    """One field of one corpus."""

    node: FilesNode
    pair: Pair | None
    field: str
    #: All of the corpus's fields, file by file: a change may look at the others.
    texts: dict[str, Sequence[Text]]
    #: Marks the rows that the slices leave; None for all rows.
    used: np.ndarray | None
    #: If given, the text is that of the rows which it changes, not the clean text.
    augmentation: Augmentation | None = None

    def blocks(self) -> Iterator[pa.Array]:
        """Yield the rows in use, after ``preprocess``, about a megabyte at a time."""
        with errors_from(self.node.context):
            steps = [resolve(function) for function in self.node.preprocess]
            for rows, cells in self._numbered_blocks():
                if self.used is not None:
                    cells = cells.filter(self.used[rows])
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
            if self.used is not None and start + len(cells) > len(self.used):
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
            None if self.used is None else np.packbits(self.used).tobytes(),
            None if spec is None else spec.side(self.field),
            tuple(node.preprocess),
            changes,
        )


def training_text(root: Node, reader: TextReader, seed: int) -> list[FieldText]:
    """Return the text below a node, without the rows that its slices hold out.

    Filters are not applied, as they need tokens. ``seed`` draws the augmented rows.
    """
    has_slices = any(node.slice for node in root.walk())
    texts: dict[Node, dict[str, Sequence[Text]]] = {}
    sizes: dict[Node, int] = {}

    def open_corpus(node: Node) -> Corpus:
        """Return a corpus whose rows are just their numbers, for the slices."""
        if isinstance(node, FilesNode):
            texts[node] = reader.read(node).fields
        sizes[node] = _size(node, texts.get(node), reader) if has_slices else 0
        return Corpus(as_view(range(sizes[node])), node, reader.pair_of(node))

    found = []
    for corpus in Slicer(open_corpus).corpora(root):
        node = corpus.node
        if not isinstance(node, FilesNode):
            continue
        used = _used_rows(corpus, sizes[node]) if has_slices else None
        clean = [
            FieldText(node, corpus.pair, f, texts[node], used) for f in texts[node]
        ]
        found += clean
        if node.augment:
            augmentation = _augmentation(node, corpus.pair, seed)
            found += [replace(text, augmentation=augmentation) for text in clean]
    return found


def each_once(texts: Sequence[FieldText]) -> list[FieldText]:
    """Leave out repeats, such as a file that two directions read."""
    first: dict[tuple[object, ...], FieldText] = {}
    for text in texts:
        first.setdefault(text.identity(), text)
    return list(first.values())


def _size(
    node: Node, texts: dict[str, Sequence[Text]] | None, reader: TextReader
) -> int:
    """Return a corpus's number of rows; 0 if only the task could tell."""
    if texts:
        first_field, *_ = texts.values()
        return sum(len(cells) for text in first_field for cells in text.blocks())
    if isinstance(node, BinarizedNode):
        split = node.split or reader.split_kind
        prefix = find_prefix(node.folder, split, reader.pair_of(node))
        return len(IndexedFile(prefix)) if prefix else 0
    return 0


def _used_rows(corpus: Corpus, size: int) -> np.ndarray:
    used = np.zeros(size, bool)
    for rows in blocks(0, len(corpus.rows)):
        used[original_rows(corpus.rows, rows)] = True
    return used


def _augmentation(node: FilesNode, pair: Pair | None, seed: int) -> Augmentation:
    with errors_from(node.context):
        return Augmentation(
            changes_of(node),
            variants=node.variants,
            seed=seed,
            languages=languages_by_field(pair),
        )
