"""Opening the corpus that a node names, by the node's kind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.hashing import key_of
from fairseq_ext.corpus.foreign.adapter import as_corpus, as_view
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.sources.synthetic_tokens import SyntheticTokens
from fairseq_ext.corpus.sources.text import TextDataset, Texts
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.zipped import ZipDataset
from fairseq_ext.recipe.building.augmenting import augmented
from fairseq_ext.recipe.building.chat_rows import ChatRows, open_chats
from fairseq_ext.recipe.building.preprocessed import open_binarized
from fairseq_ext.recipe.building.python_source import open_python
from fairseq_ext.recipe.building.raw_corpus import Original
from fairseq_ext.recipe.building.reading import CorpusText, TextReader
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.recipe.building.tokenizing import first_lines
from fairseq_ext.recipe.functions import preprocessing
from fairseq_ext.recipe.nodes import (
    BinarizedNode,
    FilesNode,
    Node,
    Pair,
    PythonNode,
    RecordsNode,
    SyntheticNode,
    TaskNode,
)
from fairseq_ext.recipe.nodes.table_keys import MESSAGES

_Tokens = TextDataset | ChatRows


class Sources:
    """Opens the corpora of one split."""

    def __init__(self, schema: Schema, split: str) -> None:
        self._schema, self._split = schema, split
        self.reader = TextReader(type(schema), schema.pair, split)

    def open(self, node: Node) -> RecipeCorpus:
        schema, pair = self._schema, self.reader.pair_of(node)
        match node:
            case FilesNode():
                return self.open_files(node)
            case BinarizedNode():
                original = open_binarized(node, schema, pair, self.reader.split_kind)
                return RecipeCorpus(original.rows, node, pair, original=original)
            case SyntheticNode():
                return RecipeCorpus(Corpus(self._synthetic(node)), node, pair)
            case TaskNode():
                return self._folder(node, pair)
            case PythonNode():
                return open_python(node, schema, pair, self._split)
        raise TypeError(f"a `{node.kind}` node is no corpus")

    def open_files(self, node: FilesNode, *, labels: bool = True) -> RecipeCorpus:
        """Tokenise a corpus into the cache, or find it there.

        Args:
            labels: Whether to read a table's labels, which depend on other corpora.
        """
        pair, text = self.reader.pair_of(node), self.reader.read(node)
        label_field = self._labels(node, text) if labels else {}
        has_documents = self._has_documents(node)
        if (
            isinstance(node, RecordsNode)
            and text.table is not None
            and text.clips is not None
        ):
            if node.augment:
                raise ValueError(
                    "`augment` would change transcripts and not their audio. To change "
                    "every one, use `preprocess`"
                )
            table, clips = text.table, text.clips
            return self._schema.open_table(node, self._split, table, clips, text.fields)
        sides = self._tokenized(node, pair, text, has_documents)
        if text.table is None:
            _check_line_counts(sides)
        unread = () if text.table is None else tuple(text.table.drops(1))
        source = (
            sides[MESSAGES]
            if MESSAGES in sides
            else ZipDataset({**sides, **label_field}).source
        )
        rows = Corpus(source, unread=unread)
        original = Original(rows, partial(_content, rows, text, sides), text.fields)
        if node.sampling is not None:
            plain = replace(node, sampling=None, augment=())
            original.unsampled = lambda: self.open_files(plain, labels=labels).rows
        return RecipeCorpus(
            augmented(rows, text, node, pair, self._schema),
            node,
            pair,
            original=original,
            has_documents=has_documents,
        )

    def _labels(self, node: FilesNode, text: CorpusText) -> dict[str, DatasetView]:
        if not isinstance(node, RecordsNode) or text.table is None:
            return {}
        labels = self._schema.labels(node, text.table)
        if labels is None and node.labels is not None:
            raise ValueError("`labels` is for classification. Remove it")
        return {} if labels is None else {"label": labels}

    def _has_documents(self, node: FilesNode) -> bool:
        if not isinstance(node, RecordsNode):
            return False
        is_possible = self._schema.is_running_text(node)
        if node.documents and not is_possible:
            raise ValueError(
                "`documents` is for language models' plain text. Remove it"
            )
        if node.documents is None:
            return is_possible and not self._schema.inputs.records_are_lines
        return node.documents

    def _tokenized(
        self, node: FilesNode, pair: Pair | None, text: CorpusText, has_documents: bool
    ) -> dict[str, _Tokens]:
        schema = self._schema
        origin = None if text.table is None else text.table.origin
        if isinstance(node, RecordsNode) and node.has_chats and text.table is not None:
            return {MESSAGES: open_chats(node, text.table, schema)}

        def tokenize(field: str) -> TextDataset:
            parts, symbols = text.fields[field], schema.symbols(field)
            sample = partial(first_lines, parts)
            return TextDataset(
                Texts(parts, origin, has_documents, text.kind_of(field)),
                symbols,
                tokenizer=schema.tokenizers.choose(node, field, pair, sample),
                transforms=preprocessing(
                    node.preprocess, node.language_of(field, pair)
                ),
                sampling=node.sampling,
            )

        return dict(zip(text.fields, shared_map(tokenize, text.fields), strict=True))

    def _synthetic(self, node: SyntheticNode) -> DatasetView:
        schema, options = self._schema, node.synthetic
        if options.rows is None and node.epoch_size is None:
            raise ValueError("`synthetic` needs `rows`, or an `epoch_size` beside it")
        ordinary = [schema.words(field).ordinary for field in schema.fields]
        symbols = np.intersect1d(ordinary[0], ordinary[-1])
        if not len(symbols):
            raise ValueError("the dictionary has no words to make rows from")
        return SyntheticTokens(
            schema.fields,
            symbols,
            schema.dictionary(schema.fields[0]).eos(),
            kind=options.kind,
            length=options.length,
            rows=options.rows,
            epoch_size=None if options.rows else node.epoch_size,
            key=key_of(options.seed, self._split, node.name),
        )

    def _folder(self, node: TaskNode, pair: Pair | None) -> RecipeCorpus:
        schema, seed = self._schema, key_of(self._schema.inputs.seed, node.name)
        if corpus := schema.open_folder(node, self._split, seed):
            return corpus
        dataset = schema.load_folder(node, node.split or self.reader.split_kind, pair)
        rows = as_corpus(schema.from_stock(as_view(dataset, seed=seed)))
        return RecipeCorpus(rows, node, pair, is_finished=True)


def _check_line_counts(sides: Mapping[str, _Tokens]) -> None:
    """Compare file by file: equal totals could hide two faults that cancel out."""
    first, *others = (side.origin for side in sides.values())
    for other in others:
        for number, lines in enumerate(first.counts):
            if lines != other.counts[number]:
                raise ValueError(
                    f"{first.files[number]} has {lines:,} lines, but "
                    f"{other.files[number]} has {other.counts[number]:,}. The two need "
                    "a line for each pair"
                )


def _content(
    rows: DatasetView, text: CorpusText, sides: Mapping[str, _Tokens]
) -> list[object]:
    """Return a value that changes with a corpus's text, its tokens or its labels."""
    texts = [[part.content for part in parts] for parts in text.fields.values()]
    return [texts, [side.entries for side in sides.values()], rows.checksum(1)]
