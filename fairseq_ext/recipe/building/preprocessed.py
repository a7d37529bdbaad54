"""Opening a ``binarized`` node: a folder that ``fairseq-preprocess`` wrote."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.cache.file_digests import file_digest
from fairseq_ext.corpus.foreign.layouts import first_difference
from fairseq_ext.corpus.sources.binarized import BinarizedDataset
from fairseq_ext.datasets.zipped import ZipDataset
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.building.dictionaries import check_same_ids
from fairseq_ext.recipe.building.raw_corpus import Original
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.nodes import BinarizedNode, Pair

#: How many tokens of a file are checked against the size of its dictionary.
_CHECKED_TOKENS = 1 << 16
#: The last few dictionaries, by their files' bytes. Corpora mostly have copies of one.
_recent: dict[bytes, Dictionary] = {}


def find_prefix(
    folder: Path, split: str, pair: Pair | None, side: int = 0
) -> Path | None:
    """Return the prefix of a split's files, in either direction of the pair."""
    names = [split]
    if pair is not None:
        names = [f"{split}.{a}-{b}.{pair[side]}" for a, b in (pair, pair[::-1])]
    for name in names:
        if (folder / f"{name}.idx").exists() or (folder / f"{name}.bin").exists():
            return folder / name
    return None


def dictionary_path(folder: Path, pair: Pair | None, side: int = 0) -> Path:
    return folder / (f"dict.{pair[side]}.txt" if pair else "dict.txt")


def open_binarized(
    node: BinarizedNode, schema: Schema, pair: Pair | None, split_kind: str
) -> Original:
    """Open a folder's split. By default that is ``split_kind``, such as ``train``."""
    folder, split = node.folder, node.split or split_kind
    if pair is None and len(schema.fields) > 1:
        raise ValueError(
            "`binarized` holds one field, or two languages, but this task has the "
            f"fields {', '.join(schema.fields)}. Use `text` or `records`"
        )
    is_default_train = node.split is None and split == "train"
    if is_default_train and find_prefix(folder, "train1", pair):
        raise ValueError(
            f"{folder} holds train1 as well as train, and would be read only in "
            "part. List each as a corpus, with `split: train`, `split: train1` "
            "and so on"
        )
    sides, files = {}, []
    for side, field in enumerate(schema.fields):
        prefix = find_prefix(folder, split, pair, side)
        if prefix is None and side and split_kind == "test":
            continue  # A test set need not have references.
        if prefix is None:
            raise _missing(folder, split, pair, side)
        dictionary = dictionary_path(folder, pair, side)
        sides[field] = _open_side(schema, field, prefix, dictionary, remap=node.remap)
        files += [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
        if node.remap:
            files.append(dictionary)

    def content() -> list[object]:
        # Which symbols `remap` merges into <unk> depends on the task's dictionary too.
        ours = [schema.symbols(f).key(None, None) for f in sides] if node.remap else []
        return [[file_digest(file) for file in files if file.exists()], ours]

    return Original(ZipDataset(sides).own_record, content)


def _open_side(
    schema: Schema, field: str, prefix: Path, dictionary_file: Path, *, remap: bool
) -> BinarizedDataset:
    """Open one side of a corpus, making sure that its ids mean what the task's do."""
    dataset = BinarizedDataset(f"{prefix}.idx")
    if not dictionary_file.is_file():
        raise FileNotFoundError(
            f"{dictionary_file} does not exist, so there is no telling what the ids in "
            f"{prefix}.bin mean. Copy in the dictionary that it was binarized with"
        )
    ours, theirs = schema.dictionary(field), _dictionary_at(dictionary_file)
    highest = int(dataset.file.tokens[:_CHECKED_TOKENS].max(initial=0))
    if highest >= len(theirs):
        raise ValueError(
            f"{prefix}.bin holds the id {highest}, but {dictionary_file} has only "
            f"{len(theirs)} symbols. It was binarized with another dictionary"
        )
    if remap and first_difference(ours, theirs) is not None:
        table = np.array([ours.index(symbol) for symbol in theirs.symbols])
        # Special symbols keep their ids: a dictionary may have overwritten the name
        # </s>, and rows must still end with the real one.
        table[: ours.nspecial] = range(ours.nspecial)
        return BinarizedDataset(f"{prefix}.idx", remap=table)
    check_same_ids(
        theirs,
        f"its dictionary {dictionary_file}",
        ours,
        f"the task's {schema.dictionary_name(field)}",
        "Binarize it with the task's dictionary, or add `remap: true`",
    )
    return dataset


def _dictionary_at(path: Path) -> Dictionary:
    content = path.read_bytes()
    if content not in _recent:
        if len(_recent) >= 4:
            _recent.clear()
        _recent[content] = load_dictionary(path)
    return _recent[content]


def check_is_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(
            f"the folder {folder} does not exist. Paths are relative to the recipe"
        )


def _missing(
    folder: Path, split: str, pair: Pair | None, side: int
) -> FileNotFoundError:
    name = f"{split}.{pair[0]}-{pair[1]}.{pair[side]}" if pair else split
    check_is_folder(folder)
    present = sorted(n[:-4] for n in os.listdir(folder) if n.endswith(".idx"))
    return FileNotFoundError(
        f"{folder / name}.idx does not exist; the folder has "
        f"{', '.join(present[:12]) or 'no .idx file'}. Check the path, `split` "
        "and `pair`"
    )
