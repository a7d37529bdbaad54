"""A dictionary, and a SentencePiece model, from a recipe's training text."""

from __future__ import annotations

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
from fairseq.data import Dictionary

from fairseq_ext.core.errors import errors_from
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.building.preprocessed import dictionary_path
from fairseq_ext.recipe.building.tokenizing import Tokenizers
from fairseq_ext.recipe.nodes import BinarizedNode, Node, Pair, Recipe
from fairseq_ext.recipe.tags import languages_of, mbart_tags, spelt
from fairseq_ext.recipe.training_text import FieldText, each_once
from fairseq_ext.tokenizers import Tokenizer

_TRAINING_LINES = 5_000_000
_LEAST_COVERAGE = 0.98


def train_sentencepiece(
    texts: Sequence[FieldText], size: int, kind: str, coverage: float
) -> bytes:
    """Return a model of ``size`` pieces, trained on up to five million lines."""
    if not _LEAST_COVERAGE <= coverage <= 1:  # The library's message would be empty.
        raise ValueError(
            f"--character-coverage must be from {_LEAST_COVERAGE} to 1, not {coverage}"
        )
    distinct = each_once(texts)
    faults: list[Exception] = []

    def lines() -> Iterator[str]:
        try:
            for cells in (cells for text in distinct for cells in text.blocks()):
                # The trainer skips long inputs, so it gets documents line by line.
                for line in pc.split_pattern(cells, "\n").flatten().to_pylist():
                    yield " ".join(line.replace("<unk>", " ").split())
        except Exception as error:  # SentencePiece would swallow it.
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


def count_tokens(
    blocks: Iterable[pa.Array], tokenizer: Tokenizer, counts: Counter[str]
) -> None:
    for cells in blocks:
        tokens = tokenizer.split_array(cells).flatten()
        symbols, numbers = pc.value_counts(tokens).flatten()
        counts.update(dict(zip(symbols.to_pylist(), numbers.to_pylist(), strict=True)))
    counts.pop("", None)


def count_symbols(
    texts: Sequence[FieldText], tokenizers: Tokenizers, threshold: int
) -> Counter[str]:
    """Count the texts' tokens. Their tokenizers' other pieces get a count of 0."""
    counts: Counter[str] = Counter()
    used: list[Tokenizer] = []
    for text in each_once(texts):
        with errors_from(text.node.context):
            tokenizer = tokenizers.choose(text.node, text.field, text.pair)
        used.append(tokenizer)
        count_tokens(text.blocks(), tokenizer, counts)
    counts = Counter({word: n for word, n in counts.items() if n >= threshold})
    for tokenizer in dict.fromkeys(used):
        # Sampling, and validation text, can give pieces that training text lacks.
        unseen = (s for s in tokenizer.symbols() if "\n" not in s and "\r" not in s)
        counts.update(dict.fromkeys(unseen, 0))
    return counts


def tags_of(recipe: Recipe, pair: Pair | None, known: Dictionary) -> list[str]:
    """Return the language tags, spelt as ``known`` has them, and the maps' tags."""
    layout = recipe.language_tags
    if pair is None:
        tags = mbart_tags(recipe, known)
    else:
        languages = languages_of(recipe, pair) if layout else []
        tags = [spelt(language, layout, known) for language in languages]
    return list(dict.fromkeys([*tags, *recipe.tags()]))


def build_dictionary(
    recipe: Recipe,
    root: Node,
    pair: Pair | None,
    counts: Counter[str],
    spare: int,
    sides: Sequence[int] = (0, 1),
) -> Dictionary:
    """Return the symbols of binarized corpora, then words, tags and spare slots.

    The first binarized corpus keeps its ids, so it needs no ``remap``. ``sides`` says
    whether the dictionary is for sources (0), for targets (1) or for both.
    """
    dictionary = Dictionary()
    for node in (node for node in root.walk() if isinstance(node, BinarizedNode)):
        own_pair = (node.pair or pair) if pair else None
        for side in sides if pair else [0]:
            with errors_from(node.context):
                theirs = load_dictionary(dictionary_path(node.folder, own_pair, side))
            for symbol, count in zip(theirs.symbols, theirs.count, strict=True):
                if symbol not in dictionary:
                    dictionary.add_symbol(symbol, count)
    # The order of fairseq-preprocess: by frequency, then alphabetically.
    for symbol, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        dictionary.add_symbol(symbol, count)
    for tag in (*tags_of(recipe, pair, dictionary), "<mask>"):
        dictionary.add_symbol(tag, 0)
    names = (f"madeupword{number:04d}" for number in itertools.count())
    size = len(dictionary) + spare
    # A multiple of 8, as fairseq-preprocess makes it, suits a GPU's matrix products.
    while len(dictionary) < size or len(dictionary) % 8:
        dictionary.add_symbol(next(names), 0)
    return dictionary
