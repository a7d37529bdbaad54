"""The files that the rows of training follow from, with their hashes."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fairseq_ext.cache.file_digests import file_digest
from fairseq_ext.cache.fingerprint import hash_file
from fairseq_ext.cache.folder import cache_root
from fairseq_ext.core.files import full_path
from fairseq_ext.core.watch import Watch
from fairseq_ext.recipe.nodes import Function, Pair
from fairseq_ext.recipe.nodes.contents import values_in
from fairseq_ext.tasks.splits import Splits

#: A file up to this size is hashed faster than its hash is found in the cache.
_SMALL_BYTES = 1 << 16
_NOT_THE_USERS = {"fairseq", "fairseq_ext", *sys.stdlib_module_names}


def hash_of(file: Path) -> str:
    return hash_file(file) if file.stat().st_size <= _SMALL_BYTES else file_digest(file)


def training_files(splits: Splits, watch: Watch) -> dict[str, str]:
    """Return the hash of each of the user's files, by its absolute path.

    Args:
        watch: Has collected the files that were read as the training split loaded.
    """
    cache = os.path.join(os.path.abspath(cache_root()), "")
    paths = {*watch.stamps, *watch.read, *map(full_path, _named_files(splits))}
    return {
        path: watch.read.get(path) or hash_of(Path(path))
        for path in sorted(paths)
        if not path.startswith(cache) and os.path.isfile(path)
    }


def _named_files(splits: Splits) -> Iterator[Path]:
    """Yield the files that are read only once, and so perhaps for another split."""
    schema = splits.schema
    root = splits.root_of(splits.training_name)
    flags = schema.tokenizers.flags
    tokenizer = vars(flags).get("setting") if flags else None  # If it has been used.
    for path in {splits.settings.data_folder, *values_in([root, tokenizer], Path)}:
        yield from _dictionaries(path, schema.pair) if path.is_dir() else [path]
    modules = [f.name.partition(":")[0] for f in values_in(root, Function)]
    modules += [cls.__module__ for cls in type(schema.task).__mro__]
    for name in modules:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and name.partition(".")[0] not in _NOT_THE_USERS:
            yield Path(file)


def _dictionaries(folder: Path, pair: Pair | None) -> Iterator[Path]:
    for pattern in [f"dict.{code}.txt" for code in pair] if pair else ["dict*.txt"]:
        yield from folder.glob(pattern)
    yield from folder.glob("input*/dict.txt")
    yield from folder.glob("label/dict.txt")
