"""A dictionary, and a SentencePiece model, from a recipe's training text."""

from __future__ import annotations

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
from fairseq.data import Dictionary

from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.lengths import blocks
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.formats import texts as readers
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.build.builder import sliced
from fairseq_ext.recipe.build.files import open_records, text_files
from fairseq_ext.recipe.build.preprocessed import dictionary_path
from fairseq_ext.recipe.build.raw_corpus import original_rows
from fairseq_ext.recipe.build.schema import Schema
from fairseq_ext.recipe.build.tokenizing import Tokenizers
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import Node, Pair, Recipe
from fairseq_ext.recipe.tags import languages_of, spelt
from fairseq_ext.tokenizers import Tokenizer

_TRAINING_LINES = 5_000_000
_LEAST_COVERAGE = 0.98


class Text(NamedTuple):
    """One corpus: the text of each field, and the rows that its slices leave."""

    node: Node
    fields: dict[str, Sequence[readers.Text]]
    rows: DatasetView | None = None
    pair: Pair | None = None

    def by_field(self) -> Iterator[tuple[str, Text]]:
        for field, texts in self.fields.items():
            yield field, self._replace(fields={field: texts})

    def blocks(self) -> Iterator[pa.Array]:
        """Yield the rows in use, field by field, about a megabyte at a time."""
        steps = [resolve(step) for step in self.node.options.get("preprocess", ())]
        used = self._used()
        with errors_from(self.node.context):
            for texts in self.fields.values():
                start = 0
                for cells in (cells for text in texts for cells in text.blocks()):
                    start += len(cells)
                    if used is not None:
                        marks = used[start - len(cells) : start]
                        cells = cells[: len(marks)].filter(marks)
                    if steps:
                        lines = [reduce(_applied, steps, s) for s in cells.to_pylist()]
                        cells = pa.array(lines, cells.type)
                    yield cells

    def _used(self) -> np.ndarray | None:
        if self.rows is None:
            return None
        parts = (original_rows(self.rows, p) for p in blocks(0, len(self.rows)))
        used = np.zeros(0, bool)
        for rows in parts:
            used.resize(max(len(used), rows.max() + 1), refcheck=False)
            used[rows] = True
        return used

    def numbered(self) -> DatasetView:
        """Return the rows in use, in the order that slices see them."""
        if self.rows is not None:
            return self.rows
        first, *_ = self.fields.values()
        count = sum(len(cells) for text in first for cells in text.blocks())
        return as_view(range(count))


def _applied(line: str, step: Any) -> str:
    return step(line)


def texts_of(node: Node, schema: type[Schema], pair: Pair | None) -> list[Text]:
    """Return the text below a node, without the rows that its slices hold out."""
    texts = [
        t for child in node.children.values() for t in texts_of(child, schema, pair)
    ]
    pair = pair and node.options.get("pair", pair)
    with errors_from(node.context):
        if node.kind == "text":
            encoding = node.options.get("encoding")
            fields: dict[str, Sequence[readers.Text]] = {
                field: [readers.FileText(path, encoding) for path in paths]
                for field, paths in text_files(node, schema.fields, pair).items()
            }
            texts = [Text(node, fields, pair=pair)]
        elif node.kind == "records":
            table = open_records(node, schema, pair)
            names = [field for field in schema.fields if field in table.fields]
            texts = [
                Text(node, {field: table.texts(field) for field in names}, pair=pair)
            ]
        if node.slice and texts:
            parts = sliced([text.numbered() for text in texts], node.slice)
            texts = [t._replace(rows=p) for t, p in zip(texts, parts, strict=True)]
    return texts


def train_sentencepiece(
    texts: list[Text], size: int, kind: str, coverage: float
) -> bytes:
    """Return a model of ``size`` pieces, trained on up to five million lines."""
    if not _LEAST_COVERAGE <= coverage <= 1:  # The library's message would be empty.
        raise ValueError(
            f"--character-coverage must be from {_LEAST_COVERAGE} to 1, not {coverage}"
        )
    faults: list[Exception] = []

    def lines() -> Iterator[str]:
        try:
            for cells in (cells for text in texts for cells in text.blocks()):
                # Line by line, for the trainer passes over a long document.
                for line in pc.split_pattern(cells, "\n").flatten().to_pylist():
                    yield " ".join(line.replace("<unk>", " ").split())
        except Exception as error:  # SentencePiece would hide it.
            faults.append(error)

    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(1)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines(),
            model_writer=model,
            vocab_size=size,
            model_type=kind,
            character_coverage=coverage,
            input_sentence_size=_TRAINING_LINES,
            max_sentence_length=1 << 14,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2] or "there is no text to train on"
        cause = re.sub("(--)?character_coverage", "--character-coverage", cause)
        cause = re.sub("(--)?vocab_size", "--sentencepiece", cause)
        faults.append(ValueError(f"cannot train --sentencepiece {size}: {cause}"))
    if faults:
        raise faults[0]
    return model.getvalue()


def count_tokens(text: Text, tokenizer: Tokenizer, counts: Counter[str]) -> None:
    for cells in text.blocks():
        tokens = tokenizer.split_array(cells).flatten()
        found = pc.value_counts(tokens)
        counts.update(
            dict(zip(*(column.to_pylist() for column in found.flatten()), strict=True))
        )
    counts.pop("", None)


def count_symbols(
    texts: list[tuple[str, Text]], tokenizers: Tokenizers, threshold: int
) -> Counter[str]:
    """Return the tokens of some fields, and all others that their models have."""
    counts: Counter[str] = Counter()
    used = {}
    for field, text in texts:
        with errors_from(text.node.context):
            tokenizer = tokenizers.choose(text.node, field, text.pair)
        used[tokenizer] = True
        count_tokens(text, tokenizer, counts)
    counts = Counter({word: n for word, n in counts.items() if n >= threshold})
    for tokenizer in used:
        # Sampling and other splits use pieces that training lacks.
        unseen = (s for s in tokenizer.symbols() if "\n" not in s and "\r" not in s)
        counts.update(dict.fromkeys(unseen, 0))
    return counts


def build_dictionary(
    recipe: Recipe,
    root: Node,
    pair: Pair | None,
    counts: Counter[str],
    spare: int,
    sides: Sequence[int] = (0, 1),
) -> Dictionary:
    """Return the symbols of binarized corpora, then words, tags and spare slots.

    The first of these keep their ids, so that corpus needs no ``remap``. ``sides``
    says whether it is for sources (0), for targets (1) or for both.
    """
    dictionary = Dictionary()
    for node in (node for node in root.walk() if node.kind == "binarized"):
        languages = pair and node.options.get("pair", pair)
        for side in sides if pair else [0]:
            with errors_from(node.context):
                theirs = load_dictionary(
                    dictionary_path(node.options["binarized"], languages, side)
                )
            for symbol, count in zip(theirs.symbols, theirs.count, strict=True):
                if symbol not in dictionary:
                    dictionary.add_symbol(symbol, count)
    # The order of fairseq-preprocess: by frequency, then alphabetically.
    for symbol, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        dictionary.add_symbol(symbol, count)
    tags = recipe.tags()
    if pair and recipe.language_tags:
        layout, languages = recipe.language_tags, languages_of(recipe, pair)
        tags = [*(spelt(language, layout, dictionary) for language in languages), *tags]
    for tag in (*tags, "<mask>"):
        dictionary.add_symbol(tag, 0)
    names = (f"madeupword{number:04d}" for number in itertools.count())
    size = len(dictionary) + spare
    while len(dictionary) < size or len(dictionary) % 8:
        dictionary.add_symbol(next(names), 0)
    return dictionary
