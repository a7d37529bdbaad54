"""The files of labels that go with a folder of audio, such as ``train.ltr``."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from fairseq.data import Dictionary

from fairseq_ext.core.errors import errors_from
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.formats.texts import FileText
from fairseq_ext.recipe.nodes import Node, TaskNode, split_kind
from fairseq_ext.recipe.vocabulary import count_tokens
from fairseq_ext.tokenizers import SpaceTokenizer


def label_file(folder: Path, split: str, kind: str) -> Path:
    path = folder / f"{split}.{kind}"
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist. It should have a line of labels for each clip; "
            "if those are in another folder, name it with `label_dir`"
        )
    return path


def label_dictionary(root: Node, split: str, kind: str, threshold: int) -> Dictionary:
    """Return the symbols of the corpora's own dictionaries, then any other labels.

    The first dictionary keeps its ids, so that corpus needs no ``remap``.
    """
    dictionary, counts = Dictionary(), Counter[str]()
    nodes = [node for node in root.walk() if isinstance(node, TaskNode)]
    if not nodes:
        raise ValueError(f"{root.context} has no `task` folder to take labels from")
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
