"""A recipe's tokenizer and ``preprocess``, as plain values that a checkpoint can hold.

What is stored is the recipe's own setting, whatever its shape, with the content of each
file in place of its path. So a new kind of tokenizer needs nothing here: once
``TokenizerSpec`` reads it from a setting, it is saved and restored like the others.
"""

from __future__ import annotations

import hashlib
import os
import sys
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fairseq_ext.cache.entries import entry_holding
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import Function

TRUST_SWITCH = "FAIRSEQ_EXT_TRUST_CHECKPOINT"
#: What :func:`pack` returns: nested dicts and lists of plain values.
Packed = Any


def pack(setting: Any, files: Collection[Path] = ()) -> Packed:
    """Replace a setting's paths by their content. Of a folder, keep only ``files``."""
    if isinstance(setting, Function):
        resolve(setting)
        module = sys.modules[setting.name.partition(":")[0]]
        source = Path(getattr(module, "__file__", None) or "/")
        beside = [source] if source.parent == setting.folder else []
        origin = {"$function": setting.name, "folder": str(setting.folder)}
        return {**origin, "files": _compressed(beside)}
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


def unpack(stored: Packed, data_folder: Path) -> Any:
    """Write a packed setting's files to the cache, and return the setting."""
    if isinstance(stored, list):
        return [unpack(value, data_folder) for value in stored]
    if not isinstance(stored, dict):
        return stored
    if "$function" in stored:
        return _function(stored, data_folder)
    if "$path" in stored:
        return _extracted(stored["files"]) / Path(stored["$path"]).name
    return {key: unpack(value, data_folder) for key, value in stored.items()}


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
        if "files" not in value:
            # The two sides' tokenizers may have files of one name.
            return {
                key: plain(
                    item, folder / key if key in ("source", "target") else folder
                )
                for key, item in value.items()
            }
        for name, content in _decompressed(value["files"]).items():
            files[folder / name] = content
        return value.get("$function") or str(folder / Path(value["$path"]).name)

    return plain(stored, Path()), files


def _compressed(files: list[Path]) -> dict[str, bytes]:
    return {file.name: zlib.compress(file.read_bytes(), 1) for file in sorted(files)}


def _extracted(files: dict[str, bytes]) -> Path:
    key = digest(
        {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    )
    return entry_holding("tokenizers", key, _decompressed(files))


def _decompressed(files: dict[str, bytes]) -> dict[str, bytes]:
    """Decompress packed files. Folders are left off: a checkpoint may name any."""
    return {Path(name).name: zlib.decompress(data) for name, data in files.items()}


def _function(stored: dict[str, Any], data_folder: Path) -> Function:
    """Find a user's function. A checkpoint's code runs only if the user says so."""
    name, files = stored["$function"], stored["files"]
    if files and os.environ.get(TRUST_SWITCH, "") not in ("", "0"):
        return Function(name, _extracted(files))
    module = name.partition(":")[0].partition(".")[0]
    places = [data_folder, Path(stored["folder"])]
    holders = [
        p for p in places if (p / f"{module}.py").exists() or (p / module).is_dir()
    ]
    function = Function(name, (holders or places)[0])
    try:
        resolve(function)
    except ImportError as error:
        advice = f"Put its module in {data_folder}, or on PYTHONPATH"
        if files:
            advice += (
                f"; or, if you trust the checkpoint, set {TRUST_SWITCH}=1 to run the "
                "copy that it holds"
            )
        raise ImportError(
            f"this model cuts text with {name}, which cannot be loaded: "
            f"{error.__cause__ or error}. {advice}"
        ) from error
    return function


def same(first: Packed, second: Packed) -> bool:
    """Say whether two packed settings are equal, wherever their files were."""
    return bool(_content_of(first) == _content_of(second))


def _content_of(stored: Packed) -> Any:
    """Return a packed setting without the names of its files and folders."""
    if isinstance(stored, list):
        return list(map(_content_of, stored))
    if not isinstance(stored, dict):
        return stored
    if "files" in stored:
        return stored.get("$function"), list(
            map(zlib.decompress, stored["files"].values())
        )
    return {key: _content_of(value) for key, value in stored.items()}
