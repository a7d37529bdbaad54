"""Finding the files of a ``text`` node, and opening the table of a ``records`` node."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from fairseq_ext.datasets.sources.records import Feature, RecordDataset
from fairseq_ext.formats.streams import (
    COMPRESSED_SUFFIXES,
    matching_files,
    plain_suffix,
)
from fairseq_ext.formats.tables.features import ColumnName, checked_column
from fairseq_ext.recipe.build.schema import Schema
from fairseq_ext.recipe.nodes import Pair, RecordsNode, TextNode
from fairseq_ext.recipe.nodes.table_keys import Column
from fairseq_ext.recipe.nodes.yaml_reader import suggestion

_ENDINGS = ("", *COMPRESSED_SUFFIXES)


def _existing(path: str) -> Path | None:
    """Return the file at ``path``, or else a compressed file of that name."""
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


def _dotted(names: Sequence[str] | None) -> list[str]:
    return [f".{name}" for name in names] if names else [""]


def text_prefixes(node: TextNode, suffixes: Sequence[str] | None) -> list[str]:
    """Return the node's paths without their suffixes, with globs expanded."""
    prefixes = []
    for path in node.paths:
        # Both sides are expanded, so that a file without its partner is noticed.
        found = {p for suffix in _dotted(suffixes) for p in _expanded(path, suffix)}
        prefixes += sorted(found) or [str(path)]
    return prefixes


def text_files(
    node: TextNode,
    fields: tuple[str, ...],
    suffixes: Sequence[str] | None,
    *,
    needs_target: bool = True,
) -> dict[str, list[Path]]:
    """Return each field's files: ``PREFIX.de`` and ``PREFIX.en``, or the one file.

    ``suffixes`` has a language for each field, or else the fields' own names.
    """
    prefixes, files = text_prefixes(node, suffixes), {}
    for field, suffix in zip(fields, _dotted(suffixes), strict=False):
        paths = [_existing(prefix + suffix) for prefix in prefixes]
        if field == "target" and not needs_target and not any(paths):
            continue
        for prefix, existing in zip(prefixes, paths, strict=True):
            if existing is None:
                advice = (
                    "`text` is the path without .LANG or .FIELD"
                    if suffixes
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
    """Open a table with the task's fields as text. Labels are ``label0`` and so on."""
    fields = schema.fields_of(node)
    columns = _named_columns(node, [*fields, *["label"] * schema.has_labels()])
    suffixes = {plain_suffix(path) for path in node.paths}
    if pair and (node.format == "tmx" or suffixes == {".tmx"}):
        columns = {**dict(zip(fields, pair, strict=False)), **columns}
    features = {}
    for field in fields:
        if field in columns or field not in schema.optional_fields:
            column, *others = _column_list(columns.get(field, field))
            if others:
                raise ValueError(
                    f"field `{field}` takes one column, not {columns[field]}"
                )
            features[field] = Feature(column, str)
    labels = {}
    if schema.has_labels() and (
        "label" in columns or "label" not in schema.optional_fields
    ):
        listed = _column_list(columns.get("label", "label"))
        labels = {f"label{n}": Feature(column, str) for n, column in enumerate(listed)}
    table = RecordDataset(
        node.paths, features | labels, required=list(labels), **node.table_options
    )
    for field in table.fields:
        table.texts(field)  # Raises for a column of lists.
    return table


def _named_columns(node: RecordsNode, known: list[str]) -> dict[str, Column]:
    """Return the node's ``fields``. A task with one field also knows it as ``text``."""
    columns = {}
    for field, column in (node.fields or {}).items():
        field = known[0] if field == "text" and len(known) == 1 else field
        if field not in known:
            raise ValueError(
                f"this task has no field `{field}`. {suggestion(field, known)}"
            )
        columns[field] = column
    return columns


def _column_list(columns: Column) -> list[ColumnName]:
    return list(
        map(checked_column, columns if isinstance(columns, list) else [columns])
    )
