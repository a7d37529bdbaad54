"""The columns of a table that say where each row's audio lies."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow.compute as pc

from fairseq_ext.corpus.sources.records import Feature, RecordDataset
from fairseq_ext.formats.table_clips import (
    AUDIO,
    DURATION,
    END,
    NO_TIME,
    START,
    TIMES,
    TableClips,
)
from fairseq_ext.formats.tables.cell_types import TEXT
from fairseq_ext.formats.tables.column_names import bare
from fairseq_ext.formats.tables.features import checked_column
from fairseq_ext.recipe.nodes import RecordsNode
from fairseq_ext.recipe.nodes.table_keys import Column

AUDIO_FIELDS = AUDIO, *TIMES
#: What tables call the start of a stretch. NeMo's have ``offset``.
_STARTS = "start", "offset", "start_time", "begin", "begin_time"


def audio_features(columns: Mapping[str, Column]) -> dict[str, Feature]:
    """Return the features for ``audio`` and for those times that ``columns`` names."""
    if END in columns and DURATION in columns:
        raise ValueError("`end` and `duration` are both given. Remove one")
    for field in AUDIO_FIELDS:
        if isinstance(columns.get(field), list):
            raise ValueError(f"field `{field}` takes one column, not {columns[field]}")
    times = {
        field: Feature(checked_column(columns[field]), "float64", default=NO_TIME)
        for field in TIMES
        if field in columns
    }
    return {AUDIO: Feature(checked_column(columns.get(AUDIO, AUDIO))), **times}


def unnamed_times(node: RecordsNode, table: RecordDataset) -> dict[str, Column]:
    """Return the columns that give a stretch under the fields' own names.

    A table whose audio has another name may list clips that have been cut already, so
    its times count only if ``fields`` names them.
    """
    given, names = node.fields or {}, {bare(name) for name in table.notes[0].names}
    if START not in given and (AUDIO in given or START not in names):
        _check_is_whole(table, [name for name in _STARTS if bare(name) in names])
        return {}
    found = [] if START in given else [START]
    if END not in given and DURATION not in given:
        found += [name for name in (END, DURATION) if name in names][:1]
    return {name: name for name in found}


def _check_is_whole(table: RecordDataset, starts: list[str]) -> None:
    """Raise if a table seems to list stretches, which would be read as whole files."""
    files = table.column(AUDIO)
    if starts and files.type == TEXT and pc.count_distinct(files).as_py() < len(files):
        raise ValueError(
            f"{table.files[0]} lists a recording more than once, and has a column "
            f"{starts[0]!r}, but `fields` names no `start`. Add `start: {starts[0]}`, "
            "and `end` or `duration`"
        )


def clips_of(node: RecordsNode, table: RecordDataset) -> TableClips:
    if node.audio_dir is not None and not node.audio_dir.is_dir():
        raise FileNotFoundError(
            f"`audio_dir` is {node.audio_dir}, which is no folder. Paths are relative "
            "to the recipe"
        )
    return TableClips(table.table, node.audio_dir, node.bad_rows or "error")
