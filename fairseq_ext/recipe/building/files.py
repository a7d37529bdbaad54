"""Finding the files of a ``text`` node, and opening the table of a ``records`` node."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fairseq_ext.corpus.sources.records import Feature, RecordDataset
from fairseq_ext.formats.streams import (
    COMPRESSED_SUFFIXES,
    matching_files,
    plain_suffix,
)
from fairseq_ext.formats.table_clips import AUDIO
from fairseq_ext.formats.tables.column_names import bare
from fairseq_ext.formats.tables.features import ColumnName, checked_column
from fairseq_ext.recipe.building.audio_fields import (
    AUDIO_FIELDS,
    audio_features,
    unnamed_times,
)
from fairseq_ext.recipe.building.chat_cells import ChatColumn
from fairseq_ext.recipe.building.column_languages import check_column_languages
from fairseq_ext.recipe.building.columns import tests_of
from fairseq_ext.recipe.building.joined_columns import JoinedColumns
from fairseq_ext.recipe.building.schema import TRANSCRIPT, Schema
from fairseq_ext.recipe.building.turn_roles import check_turn_roles
from fairseq_ext.recipe.nodes import FilesNode, Pair, RecordsNode
from fairseq_ext.recipe.nodes.table_keys import MESSAGES, Column
from fairseq_ext.recipe.nodes.yaml_reader import suggestion

_ENDINGS = ("", *COMPRESSED_SUFFIXES)
_T = TypeVar("_T")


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


def text_prefixes(node: FilesNode, suffixes: Sequence[str] | None) -> list[str]:
    """Return the node's paths without their suffixes, with globs expanded."""
    if isinstance(node.paths, dict):  # It names whole files.
        return []
    prefixes = []
    for path in node.paths:
        # Both sides are expanded, so that a file without its partner is noticed.
        found = {p for suffix in _dotted(suffixes) for p in _expanded(path, suffix)}
        prefixes += sorted(found) or [str(path)]
    return prefixes


def text_files(
    node: FilesNode,
    fields: tuple[str, ...],
    suffixes: Sequence[str] | None,
    *,
    needs_target: bool = True,
) -> dict[str, list[Path]]:
    """Return each field's files: ``PREFIX.de`` and ``PREFIX.en``, or the one file.

    ``suffixes`` has a language for each field, or else the fields' own names.
    """
    if isinstance(node.paths, dict):
        named = _by_field(node.paths, list(fields))
        nodes = {field: replace(node, paths=paths) for field, paths in named.items()}
        by_field = _files_by_field(nodes, fields, needs_target)
        _check_endings(by_field, dict(zip(fields, suffixes or (), strict=False)))
        return by_field
    prefixes, files = text_prefixes(node, suffixes), {}
    for field, suffix in zip(fields, _dotted(suffixes), strict=False):
        paths = [_existing(prefix + suffix) for prefix in prefixes]
        if field == "target" and not needs_target and not any(paths):
            continue
        for prefix, existing in zip(prefixes, paths, strict=True):
            if existing is None:
                advice = (
                    "`text` is the path without .LANG or .FIELD, or names each file, "
                    f"as in {{{fields[0]}: FILE, {fields[-1]}: FILE}}"
                    if suffixes
                    else "Check `text`"
                )
                raise FileNotFoundError(
                    f"{prefix}{suffix} does not exist. {advice}; paths are relative "
                    "to the recipe"
                )
        files[field] = [path for path in paths if path is not None]
    return files


def _files_by_field(
    nodes: dict[str, FilesNode], fields: tuple[str, ...], needs_target: bool
) -> dict[str, list[Path]]:
    """Return the files of ``{source: FILE, target: FILE}``, which pair up in order."""
    files: dict[str, list[Path]] = {}
    for field in fields:
        if field in nodes:
            files |= text_files(nodes[field], (field,), None)
        elif field != "target" or needs_target:
            raise ValueError(f"`text` names no file for `{field}`. Add one")
    if len(set(map(len, files.values()))) > 1:
        counts = " and ".join(f"{len(files[field])} for `{field}`" for field in files)
        raise ValueError(f"`text` needs as many files for each field, but has {counts}")
    return files


def _check_endings(files: dict[str, list[Path]], endings: dict[str, str]) -> None:
    """Raise if a field's file ends in another field's language, and not in its own."""
    for field, own in endings.items():
        for file in files.get(field, ()):
            found = plain_suffix(file).removeprefix(".")
            if found != own.lower() and found in map(str.lower, endings.values()):
                raise ValueError(
                    f"`{field}` stands for {own}, but its file is {file}. Exchange the "
                    "files in `text`, or give the corpus its own `pair`"
                )


def open_records(
    node: RecordsNode,
    schema: type[Schema],
    pair: Pair | None = None,
    other: Mapping[str, Feature] | None = None,
    *,
    needs_target: bool = True,
) -> RecordDataset:
    """Open a table with the task's fields as text. Labels are ``label0`` and so on.

    Args:
        other: More columns to read, by the names that they get.
        needs_target: If not, a table may lack a column `target` that `fields` omits.
    """
    fields = schema.fields_of(node)
    known = [*fields, *["label"] * schema.has_labels()]
    given = dict(node.fields or {})
    if schema.reads_audio:
        known += AUDIO_FIELDS
        if not fields:  # Pretraining may share a recipe with a task that has labels.
            given.pop(TRANSCRIPT, None)
    elif node.audio_dir is not None:
        raise ValueError("`audio_dir` is for the speech tasks. Remove it")
    columns = _by_field(given, known)
    if node.turns is not None and not node.has_chats:
        raise ValueError("`turns` goes with `fields: {messages: COLUMN}`. Remove it")
    suffixes = {plain_suffix(path) for path in node.paths}
    if pair and (node.format == "tmx" or suffixes == {".tmx"}):
        columns = {**dict(zip(fields, pair, strict=False)), **columns}
    features = dict(other or {})
    for field in fields:
        if field in columns or field not in schema.optional_fields:
            features[field] = _text_feature(field, columns.get(field, field))
    labels = {}
    if schema.has_labels() and (
        "label" in columns or "label" not in schema.optional_fields
    ):
        listed = _column_list(columns.get("label", "label"))
        labels = {f"label{n}": Feature(column, str) for n, column in enumerate(listed)}
    options = {**node.table_options, "where": tests_of(node, in_columns=False)}
    if pair and not needs_target and "target" not in columns:
        sources = RecordDataset(node.paths, {"source": features["source"]}, **options)
        if not any("target" in map(bare, notes.names) for notes in sources.notes):
            del features["target"]
    audio = audio_features(columns) if schema.reads_audio else {}
    required = [*labels, AUDIO, *fields] if audio else list(labels)
    table = RecordDataset(
        node.paths, features | labels | audio, required=required, **options
    )
    if audio and (times := unnamed_times(node, table)):
        return open_records(replace(node, fields=given | times), schema, pair, other)
    for field in (*features, *labels):
        table.texts(field)  # Raises for a column of lists.
    if pair:
        check_column_languages(table, pair)
    check_turn_roles(node, columns)
    return table


def _text_feature(field: str, given: Column) -> Feature:
    columns = _column_list(given)
    if field != MESSAGES:
        return JoinedColumns(columns) if columns[1:] else Feature(columns[0], str)
    if columns[1:]:
        raise ValueError(f"field `{field}` takes one column, not {given}")
    return ChatColumn(columns[0])


def _by_field(given: Mapping[str, _T], known: list[str]) -> dict[str, _T]:
    """Check the fields' names. A task with one field also knows it as ``text``."""
    values = {}
    for field, value in given.items():
        field = known[0] if field == "text" and len(known) == 1 else field
        if field not in known:
            raise ValueError(
                f"this task has no field `{field}`. {suggestion(field, known)}"
            )
        values[field] = value
    return values


def _column_list(columns: Column) -> list[ColumnName]:
    return list(
        map(checked_column, columns if isinstance(columns, list) else [columns])
    )
