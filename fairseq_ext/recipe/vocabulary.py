"""A dictionary, and a SentencePiece model, from a recipe's training text."""

from __future__ import annotations

import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
from fairseq.data import Dictionary

from fairseq_ext.core.errors import errors_from
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.readers.dictionary import load_dictionary
from fairseq_ext.readers.lines import read_lines
from fairseq_ext.readers.tokenizers import Tokenizer
from fairseq_ext.recipe.build import sliced
from fairseq_ext.recipe.files import open_records, text_files
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import Node, Pair, Recipe, language_tag
from fairseq_ext.recipe.preprocessed import dictionary_path
from fairseq_ext.recipe.schema import Schema, tags_of

_LINES = 20_000
_TRAINING_LINES = 5_000_000


class Text(NamedTuple):
    """One corpus: a way to read the lines of each field, and the rows to use."""

    node: Node
    fields: list[Callable[[], Iterable[str]]]
    rows: np.ndarray | None = None

    def lines(self) -> Iterator[str]:
        steps = [resolve(step) for step in self.node.options.get("preprocess", ())]
        with errors_from(self.node.context):
            for read in self.fields:
                lines = iter(read())
                if self.rows is not None:
                    lines = itertools.compress(lines, np.bincount(self.rows))
                for line in lines:
                    yield reduce(lambda text, step: step(text), steps, line)

    def numbers(self) -> np.ndarray:
        """Return the numbers of the rows in use, in the order that slices see them."""
        if self.rows is not None:
            return self.rows
        return np.arange(sum(1 for _ in self.fields[0]()))


def texts_of(node: Node, schema: type[Schema], pair: Pair | None) -> list[Text]:
    """Return the text below a node, without the rows that its slices hold out."""
    texts = [
        t for child in node.children.values() for t in texts_of(child, schema, pair)
    ]
    with errors_from(node.context):
        if node.kind == "text":
            encoding = node.options.get("encoding")
            files = text_files(
                node, schema.fields, pair and node.options.get("pair", pair)
            )
            texts = [Text(node, [_reader(paths, encoding) for paths in files.values()])]
        elif node.kind == "records":
            table = open_records(node, schema)
            columns = [table.column(f) for f in schema.fields if f in table.fields]
            texts = [Text(node, [_cells(column) for column in columns])]
        if "slice" in node.options and texts:
            numbers = [text.numbers() for text in texts]
            parts = sliced([as_view(rows) for rows in numbers], node.options["slice"])
            texts = [
                text._replace(rows=rows[part.rows(np.arange(len(part)), 1)])
                for text, rows, part in zip(texts, numbers, parts, strict=True)
            ]
    return texts


def _reader(paths: list[Path], encoding: str | None) -> Callable[[], Iterable[str]]:
    return lambda: (
        line for path in paths for line in read_lines(path, encoding=encoding)
    )


def _cells(column: pa.ChunkedArray) -> Callable[[], Iterable[str]]:
    starts = range(0, len(column), _LINES)
    return lambda: (
        cell for at in starts for cell in column.slice(at, _LINES).to_pylist()
    )


def train_sentencepiece(
    texts: list[Text], size: int, kind: str, coverage: float
) -> bytes:
    """Return a model of ``size`` pieces, trained on up to five million lines."""
    faults: list[Exception] = []

    def lines() -> Iterator[str]:
        try:
            for text in texts:
                for line in text.lines():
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
        faults.append(ValueError(f"cannot train --sentencepiece {size}: {cause}"))
    if faults:
        raise faults[0]
    return model.getvalue()


def count_tokens(text: Text, tokenizer: Tokenizer, counts: Counter[str]) -> None:
    lines = text.lines()
    while part := list(itertools.islice(lines, _LINES)):
        tokens = tokenizer.split_array(pa.array(part, pa.large_string())).flatten()
        found = pc.value_counts(tokens)
        counts.update(
            dict(zip(*(column.to_pylist() for column in found.flatten()), strict=True))
        )
    counts.pop("", None)


def languages_of(recipe: Recipe, pair: Pair) -> list[str]:
    pairs = [pair, *(node.options.get("pair", pair) for node in recipe.walk())]
    return list(dict.fromkeys(language for both in pairs for language in both))


def build_dictionary(
    recipe: Recipe, root: Node, pair: Pair | None, counts: Counter[str], spare: int
) -> Dictionary:
    """Return the symbols of binarized corpora, then words, tags and spare slots.

    The first of these keep their ids, so that corpus needs no ``remap``.
    """
    dictionary = Dictionary()
    for node in (node for node in root.walk() if node.kind == "binarized"):
        languages = pair and node.options.get("pair", pair)
        for side in range(2 if pair else 1):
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
    tags = tags_of(recipe)
    if pair and recipe.language_tags:
        tags = [*map(language_tag, languages_of(recipe, pair)), *tags]
    for tag in (*tags, "<mask>"):
        dictionary.add_symbol(tag, 0)
    names = (f"madeupword{number:04d}" for number in itertools.count())
    size = len(dictionary) + spare
    while len(dictionary) < size or len(dictionary) % 8:
        dictionary.add_symbol(next(names), 0)
    return dictionary
