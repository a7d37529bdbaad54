"""Refusing to write over anything that the command or the recipe reads."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

from fairseq_ext.formats.streams import COMPRESSED_SUFFIXES, matching_files
from fairseq_ext.recipe.building.files import text_prefixes
from fairseq_ext.recipe.nodes import SPLIT_KINDS, FolderNode, Pair, Recipe, TextNode
from fairseq_ext.recipe.nodes.contents import values_in


def files_read(recipe: Recipe, pair: Pair | None) -> Iterator[Path]:
    """Yield the files that a recipe names, and those of its data folders."""
    for path in set(values_in(recipe, Path)):
        yield path
        if glob.has_magic(str(path)):
            yield from matching_files(path)
    for node in recipe.corpora():
        if isinstance(node, FolderNode):
            yield from node.folder.glob("dict*.txt")
            yield from node.folder.glob("*/dict.txt")
            for split in [node.split] if node.split else SPLIT_KINDS:
                yield from node.folder.glob(f"{glob.escape(split)}.*")
        elif isinstance(node, TextNode) and (languages := node.pair or pair):
            # With the language sh, `text: start/train` is start/train.sh.
            for prefix in text_prefixes(node, languages):
                for language, end in product(languages, ("", *COMPRESSED_SUFFIXES)):
                    yield Path(f"{prefix}.{language}{end}")


def check_binarized_data(recipe: Recipe, dest: Path, *, trims: bool) -> None:
    """Raise if new dictionaries in ``dest`` would change the meaning of data there."""
    for node in recipe.corpora():
        if isinstance(node, FolderNode) and node.folder.resolve() == dest.resolve():
            raise FileExistsError(
                f"{node.context} is read from {dest}, and with new dictionaries there "
                "its ids would mean other words. Choose another --dest"
            )
    if trims and (index := next(dest.glob("*.idx"), None)):
        raise FileExistsError(
            f"{index} is binarized data, whose ids would mean other words with the "
            "dictionaries of --trim. Choose another --dest"
        )


def check_outputs(
    outputs: Iterable[Path], inputs: Iterable[Path] = (), *, force: bool
) -> None:
    """Raise if an output is one of the inputs, or exists and ``force`` is not set."""
    existing = [path for path in outputs if path.exists()]
    for given in filter(os.path.exists, inputs):
        for path in existing:
            if path.samefile(given):
                raise FileExistsError(
                    f"{path} is an input, of this command or of the recipe. Choose "
                    "another --dest"
                )
    if existing and not force:
        raise FileExistsError(
            f"{existing[0]} exists, and models trained with it depend on it. Choose "
            "another place, or pass --force"
        )
