"""The text that a node names: its files and columns."""

from __future__ import annotations

import glob
import os
from pathlib import Path

from fairseq_ext.datasets.sources.records import Feature, RecordDataset
from fairseq_ext.formats.streams import (
    COMPRESSED_SUFFIXES,
    matching_files,
    plain_suffix,
)
from fairseq_ext.recipe.build.schema import Schema
from fairseq_ext.recipe.nodes import Pair, RecordsNode, TextNode
from fairseq_ext.recipe.nodes.yaml_reader import suggestion

_ENDINGS = ("", *COMPRESSED_SUFFIXES)


def _existing(path: str) -> Path | None:
    found = [Path(path + end) for end in _ENDINGS if os.path.isfile(path + end)]
    return found[0] if found else None


def _expanded(path: Path, suffix: str) -> list[str]:
    """Return the prefixes that ``path``, which may be a glob, stands for."""
    if _existing(f"{path}{suffix}") or not glob.has_magic(str(path)):
        return [str(path)]
    found = {
        str(match).removesuffix(suffix + end)
        for end in (_ENDINGS if suffix else [""])
        for match in matching_files(Path(f"{path}{glob.escape(suffix + end)}"))
    }
    return sorted(found)


def _suffixes(pair: Pair | None) -> list[str]:
    return [f".{language}" for language in pair] if pair else [""]


def text_prefixes(node: TextNode, pair: Pair | None) -> list[str]:
    prefixes = []
    for path in node.paths:
        # Both sides are expanded, so that a file without its partner is noticed.
        found = {p for suffix in _suffixes(pair) for p in _expanded(path, suffix)}
        prefixes += sorted(found) or [str(path)]
    return prefixes


def text_files(
    node: TextNode,
    fields: tuple[str, ...],
    pair: Pair | None,
    *,
    needs_target: bool = True,
) -> dict[str, list[Path]]:
    """Return each field's files: ``PREFIX.de`` and ``PREFIX.en``, or the one file."""
    prefixes, files = text_prefixes(node, pair), {}
    for field, suffix in zip(fields, _suffixes(pair), strict=False):
        paths = [_existing(prefix + suffix) for prefix in prefixes]
        if field == "target" and not needs_target and not any(paths):
            continue
        for prefix, existing in zip(prefixes, paths, strict=True):
            if existing is None:
                advice = (
                    "`text` is the path without the language"
                    if pair
                    else "Check `text`"
                )
                raise FileNotFoundError(
                    f"{prefix}{suffix} does not exist. {advice}; paths are relative "
                    "to the recipe"
                )
        files[field] = [path for path in paths if path is not None]
    return files


def open_records(
    node: RecordsNode, schema: type[Schema], pair: Pair | None = None
) -> RecordDataset:
    """Open a table with the task's fields as text; labels are ``label0`` and on."""
    known = [*schema.fields, *["label"] * schema.has_labels()]
    columns = dict(node.fields or {})
    if len(known) == 1 and "text" in columns:
        columns = {
            known[0] if field == "text" else field: c for field, c in columns.items()
        }
    for field in columns:
        if field not in known:
            raise ValueError(
                f"this task has no field `{field}`. {suggestion(field, known)}"
            )
    suffixes = {plain_suffix(path) for path in node.paths}
    if pair and (node.format == "tmx" or suffixes == {".tmx"}):
        columns = {**dict(zip(schema.fields, pair, strict=False)), **columns}
    features = {}
    for field in known:
        if field in columns or field not in schema.optional_fields:
            column = columns.get(field, field)
            listed = column if isinstance(column, list) else [column]
            if field != "label" and len(listed) > 1:
                raise ValueError(f"field `{field}` takes one column, not {column}")
            for number, name in enumerate(listed):
                features[f"label{number}" if field == "label" else field] = Feature(
                    name, str
                )
    labels = [field for field in features if field not in schema.fields]
    return RecordDataset(node.paths, features, required=labels, **node.table_options)
