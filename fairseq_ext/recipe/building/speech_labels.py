"""The labels of clips: a table's transcripts, or a folder's ``train.ltr``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fairseq.data import Dictionary

from fairseq_ext.core.errors import errors_from
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.formats.texts import FileText
from fairseq_ext.recipe.building.schema import TRANSCRIPT
from fairseq_ext.recipe.building.tokenizing import Tokenizers
from fairseq_ext.recipe.nodes import FilesNode, Node, TaskNode, split_kind
from fairseq_ext.recipe.training_text import FieldText, each_once
from fairseq_ext.recipe.vocabulary import count_tokens
from fairseq_ext.tokenizers import SpaceTokenizer, Tokenizer
from fairseq_ext.tokenizers.plain import LetterTokenizer


def label_file(folder: Path, split: str, kind: str) -> Path:
    path = folder / f"{split}.{kind}"
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist. It should have a line of labels for each clip; "
            "if those are in another folder, name it with `label_dir`"
        )
    return path


def label_tokenizer(node: FilesNode, kind: str, tokenizers: Tokenizers) -> Tokenizer:
    """Transcripts are spelt, unless other labels are asked for and have a tokenizer."""
    if kind == "ltr" or node.tokenizer is None:
        return LetterTokenizer()
    return tokenizers.choose(node, TRANSCRIPT, None)


def label_dictionary(
    root: Node, split: str, kind: str, threshold: int, texts: Sequence[FieldText]
) -> Dictionary:
    """Return the symbols of the corpora's own dictionaries, then any other labels.

    The first dictionary keeps its ids, so that corpus needs no ``remap``.

    Args:
        texts: The transcripts of the tables.
    """
    dictionary, counts = Dictionary(), Counter[str]()
    nodes = [node for node in root.walk() if isinstance(node, TaskNode)]
    if not (nodes or texts):
        raise ValueError(
            f"{root.context} has no `records` or `task` folder to take labels from"
        )
    tokenizers = Tokenizers()
    for text in each_once(texts):
        with errors_from(text.node.context):
            tokenizer = label_tokenizer(text.node, kind, tokenizers)
        count_tokens(text.blocks(), tokenizer, counts)
    for node in nodes:
        folder = node.label_dir or node.folder
        name = node.split or split_kind(split) or split
        with errors_from(node.context):
            labels = FileText(label_file(folder, name, kind))
            if (own := folder / f"dict.{kind}.txt").is_file():
                for symbol in load_dictionary(own).symbols:
                    dictionary.add_symbol(symbol, 0)
            count_tokens(labels.blocks(), SpaceTokenizer(), counts)
    for symbol, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if count >= threshold or symbol in dictionary:
            dictionary.add_symbol(symbol, count)
    return dictionary
