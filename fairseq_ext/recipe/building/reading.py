"""The raw text of a ``text`` or ``records`` node, before any tokenizer.

No dictionary is needed here, so ``fairseq-ext vocab`` reads what training will.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.corpus.sources.records import Feature, RecordDataset
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.streams import list_files
from fairseq_ext.formats.texts import FileText, Text
from fairseq_ext.recipe.building.audio_fields import clips_of
from fairseq_ext.recipe.building.files import open_records, text_files
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.nodes import (
    FilesNode,
    Node,
    Pair,
    RecordsNode,
    TextNode,
    split_kind,
)
from fairseq_ext.tokenizers.encoder import TextKind


class CorpusText(NamedTuple):
    #: The text of each field, file by file.
    fields: dict[str, Sequence[Text]]
    #: For ``records``, the table that has these columns.
    table: RecordDataset | None = None
    #: For speech, the audio of each row of that table.
    clips: Clips | None = None

    def kind_of(self, field: str) -> TextKind:
        if self.table is None:
            return TextKind.LINE
        return TextKind.LATER_CELL if field == "response" else TextKind.CELL


class TextReader:
    """Reads the corpora of one split. ``pair`` is the run's, if it translates."""

    def __init__(self, schema: type[Schema], pair: Pair | None, split: str) -> None:
        self._schema, self._pair = schema, pair
        #: ``train``, ``valid`` or ``test``; or the split's name, if it is none of them.
        self.split_kind = split_kind(split) or split

    def pair_of(self, node: Node) -> Pair | None:
        """Return a corpus's languages, having checked that the task can read it."""
        if node.kind not in self._schema.kinds:
            kinds = ", ".join(f"`{kind}`" for kind in self._schema.kinds)
            raise ValueError(f"this task cannot read `{node.kind}`. It takes {kinds}")
        if node.pair and self._pair is None:
            raise ValueError(
                "`pair` is for translation tasks, and so is `pairs`. Remove it"
            )
        return node.pair or self._pair

    def read(self, node: FilesNode) -> CorpusText:
        if isinstance(node, RecordsNode):
            table = self._table(node)
            fields = [f for f in self._schema.fields_of(node) if f in table.fields]
            clips = clips_of(node, table) if self._schema.reads_audio else None
            return CorpusText({f: table.texts(f) for f in fields}, table, clips)
        if not isinstance(node, TextNode):
            raise TypeError(f"a `{node.kind}` node has no files of text")
        return CorpusText(
            {
                field: [FileText(path, node.encoding) for path in paths]
                for field, paths in self._text_files(node).items()
            }
        )

    def column(self, node: RecordsNode, name: str) -> Sequence[Text]:
        """Return any column of a table as text, with a cell for each of its rows."""
        other = {"by": Feature(name, str)}
        table = self._table(node, other)
        if len(table) != len(self.read(node).table or ()):
            raise ValueError(
                f"some rows have no valid value in the column {name!r}, so `by` cannot "
                "tell their side. Give each row one"
            )
        return table.texts("by")

    def by_files(self, node: FilesNode) -> list[tuple[FilesNode, list[Path]]]:
        """Return a corpus for each table, or each pair of files, with those files."""
        if isinstance(node, RecordsNode):
            return [(replace(node, paths=[f]), [f]) for f in list_files(node.paths)]
        by_field, shards = self._text_files(node), []
        for files in zip(*by_field.values(), strict=True):
            paths = {field: [file] for field, file in zip(by_field, files, strict=True)}
            shards.append((replace(node, paths=paths), list(files)))
        return shards

    def _table(
        self, node: RecordsNode, other: Mapping[str, Feature] | None = None
    ) -> RecordDataset:
        needs_target = self.split_kind != "test"
        return open_records(
            node, self._schema, self.pair_of(node), other, needs_target=needs_target
        )

    def _text_files(self, node: FilesNode) -> dict[str, list[Path]]:
        needs_target = self.split_kind != "test"
        fields, suffixes = self._schema.fields, self._suffixes(node)
        return text_files(node, fields, suffixes, needs_target=needs_target)

    def _suffixes(self, node: Node) -> Sequence[str] | None:
        """Return what ends the name of each field's file: a language, or the field."""
        fields = self._schema.fields
        return self.pair_of(node) or (fields if len(fields) > 1 else None)
