"""A recipe's tokenizer and ``preprocess``, as plain values that a checkpoint can hold.

What is stored is the recipe's own setting, whatever its shape, with the content of each
file in place of its path. So a new kind of tokenizer needs nothing here: once
``TokenizerSpec`` reads it from a setting, it is saved and restored like the others.
Of a function, only the name and a hash are stored, since its module may hold secrets.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from fairseq_ext.cache.entries import entry_holding
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.recipe.nodes import Function

#: What :func:`pack` returns: nested dicts and lists of plain values.
Packed = Any


def pack(setting: Any, files: Collection[Path] = ()) -> Packed:
    """Replace a setting's paths by their content. Of a folder, keep only ``files``."""
    if isinstance(setting, Function):
        module = module_in(setting.folder, setting.name)
        return {
            "$function": setting.name,
            "folder": str(setting.folder),
            "hash": module and hash_of_module(module.read_bytes()),
        }
    if isinstance(setting, Path):
        if setting.is_dir():
            held = [file for file in files if file.parent == setting]
            return {"$path": ".", "files": _compressed(held)}
        return {"$path": setting.name, "files": _compressed([setting])}
    if isinstance(setting, dict):
        return {key: pack(value, files) for key, value in setting.items()}
    if isinstance(setting, list):
        return [pack(value, files) for value in setting]
    return setting


def module_in(folder: Path, function: str) -> Path | None:
    """Return the file of a function's module, if it is in ``folder``."""
    stem = folder.joinpath(*function.partition(":")[0].split("."))
    files = stem / "__init__.py", stem.with_suffix(".py")
    return next((file for file in files if file.is_file()), None)


def hash_of_module(source: bytes) -> str:
    # git may change the line ends of a module that is handed on.
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def _replaced(
    stored: Packed, path: Callable[[Packed], Any], function: Callable[[Packed], Any]
) -> Any:
    """Return a packed setting with a new value for each path and each function."""
    if isinstance(stored, list):
        return [_replaced(value, path, function) for value in stored]
    if not isinstance(stored, dict):
        return stored
    if "$function" in stored:
        return function(stored)
    if "$path" in stored:
        return path(stored)
    return {key: _replaced(value, path, function) for key, value in stored.items()}


def unpack(stored: Packed, find: Callable[[Packed], Any]) -> Any:
    """Write a packed setting's files to the cache, and return the setting.

    Args:
        find: Returns the function that a packed one stands for.
    """
    return _replaced(stored, lambda p: extracted(p) / Path(p["$path"]).name, find)


def by_content(stored: Packed) -> Any:
    """Return a setting for comparing, in which a file's name is a hash of its bytes."""

    def named(path: Packed) -> Path:
        contents = _decompressed(path).values()
        name = digest([hashlib.sha256(data).hexdigest() for data in contents])
        # The ending tells a tokenizer.json from a SentencePiece model.
        return Path(name + ".json" * path["$path"].lower().endswith(".json"))

    return _replaced(stored, named, lambda function: function["$function"])


def without_code(stored: Packed) -> Packed:
    """Replace the copies of modules, which a card of version 1 holds, by hashes."""

    def hashed(function: Packed) -> Packed:
        kept = {key: value for key, value in function.items() if key != "files"}
        for source in _decompressed(function).values():
            kept["hash"] = hash_of_module(source)
        return kept

    return _replaced(stored, lambda path: path, hashed)


def as_files(stored: Packed) -> tuple[Any, dict[Path, bytes]]:
    """Return a packed setting as a recipe would write it, and the files that it names.

    The paths are relative. No function is imported.
    """
    files: dict[Path, bytes] = {}

    def plain(value: Packed, folder: Path) -> Any:
        if isinstance(value, list):
            return [plain(item, folder) for item in value]
        if not isinstance(value, dict):
            return value
        if "$function" not in value and "$path" not in value:
            # The two sides' tokenizers may have files of one name.
            return {
                key: plain(
                    item, folder / key if key in ("source", "target") else folder
                )
                for key, item in value.items()
            }
        for name, content in _decompressed(value).items():
            files[folder / name] = content
        return value.get("$function") or str(folder / Path(value["$path"]).name)

    return plain(stored, Path()), files


def extracted(stored: Packed) -> Path:
    """Return a folder in the cache that has the files of a packed path or function."""
    files = stored["files"].items()
    key = digest({name: hashlib.sha256(data).hexdigest() for name, data in files})
    return entry_holding("tokenizers", key, _decompressed(stored))


def _compressed(files: list[Path]) -> dict[str, bytes]:
    return {file.name: zlib.compress(file.read_bytes(), 1) for file in sorted(files)}


def _decompressed(stored: Packed) -> dict[str, bytes]:
    """Decompress packed files. Folders are left off: a checkpoint may name any."""
    files = stored.get("files", {}).items()
    return {Path(name).name: zlib.decompress(data) for name, data in files}
