"""The kinds of node, each with the keys that it takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any, ClassVar

from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.rules import Adapt
from fairseq_ext.corpus.sources import synthetic_tokens
from fairseq_ext.recipe.nodes.augment import ListedChange, read_changes, read_preprocess
from fairseq_ext.recipe.nodes.keys import Settings, key, saved_form
from fairseq_ext.recipe.nodes.maps import MapStep, read_maps
from fairseq_ext.recipe.nodes.selection import Filter, Slice, read_filter, read_slice
from fairseq_ext.recipe.nodes.table_keys import (
    MESSAGES,
    Column,
    read_fields,
    read_labels,
    read_turns,
    read_where,
)
from fairseq_ext.recipe.nodes.tokenizer_keys import (
    TokenizerSetting,
    read_sampling,
    read_tokenizer,
)
from fairseq_ext.recipe.nodes.values import (
    Function,
    Pair,
    Reader,
    Schedule,
    one_of,
    one_or_more,
    read_count,
    read_function,
    read_pair,
    read_paths,
    read_positive,
    read_schedule,
)
from fairseq_ext.recipe.nodes.yaml_reader import Value
from fairseq_ext.tokenizers.sampling import MAX_VARIANTS


def _read_variants(value: Value) -> int:
    if value.integer() > MAX_VARIANTS:
        raise value.error(f"`variants` must be from 1 to {MAX_VARIANTS}")
    return value.integer()


class Node(Settings):
    """One entry of a recipe: a corpus, or a mix of nodes."""

    #: The key that makes a node one of this kind.
    kind: ClassVar[str]

    #: ``german/news``; a split that is one corpus has the split's name.
    name: str
    #: Its file and line.
    where: str
    #: A mix's nodes, by the last part of their names. A corpus has none.
    children: Mapping[str, Node] = dataclasses.field(default_factory=dict)
    #: The splits that its filter's ``not_in`` stands for.
    held_out: Sequence[str] = ()

    ratio: float = key(Value.number, 1, cached=False)
    weight: Schedule | None = key(read_schedule, cached=False)
    epoch_size: int | None = key(Value.integer, cached=False)
    pair: Pair | None = key(read_pair, inherited=True)
    language: str | None = key(Value.text, inherited=True, cached=False)
    max_tokens: int | None = key(Value.integer, inherited=True, cached=False)
    slice: Slice | None = key(read_slice, cached=False)
    filter: Filter = key(read_filter, Filter(), cached=False)
    steps: Sequence[MapStep] = key(read_maps, (), name="map", cached=False)
    # Every kind has these two, so that a corpus with no text cannot ignore its mix's.
    augment: Sequence[ListedChange] = key(read_changes, (), inherited=True)
    variants: int = key(_read_variants, 4, inherited=True)

    @property
    def context(self) -> str:
        """The beginning of a message about this node."""
        return f"{self.where}: corpus {self.name!r}"

    @property
    def identity(self) -> str:
        """Equal for corpora that differ only in name and share. They are read once."""
        return repr(dataclasses.replace(self, name="", where="", ratio=1, weight=None))

    def language_of(self, field: str, pair: Pair | None) -> str | None:
        """Return a field's language, in a corpus that has the languages ``pair``."""
        return pair[field == "target"] if pair else self.language

    def line_of(self, name: str) -> str:
        """Return the file and line of a key, or of the node if the key is unset."""
        return self.lines.get(name, self.where)

    def walk(self) -> Iterator[Node]:
        """Yield this node and all below it, in the recipe's order."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def corpora(self) -> list[Node]:
        return [node for node in self.walk() if not node.children]

    def mapped_corpora(
        self, path: str = "", outer: Sequence[MapStep] = ()
    ) -> Iterator[tuple[str, Node, Sequence[MapStep]]]:
        """Yield each corpus's path, the corpus, and its maps and then its mixes'."""
        steps = (*self.steps, *outer)
        if not self.children:
            yield path, self, steps
        for name, child in self.children.items():
            yield from child.mapped_corpora(f"{path}{name}/", steps)

    def switched_off(self) -> list[Node]:
        """Return the nodes that a ratio or a weight of 0 keeps out of every epoch."""
        share = self.ratio if self.weight is None else self.weight
        if not any(share.values() if isinstance(share, dict) else [share]):
            return list(self.walk())
        return [n for child in self.children.values() for n in child.switched_off()]

    def with_corpora(self, change: Callable[[Node], Node]) -> Node:
        """Return a copy of the tree with ``change(corpus)`` in place of each corpus."""
        if not self.children:
            return change(self)
        children = {k: node.with_corpora(change) for k, node in self.children.items()}
        return dataclasses.replace(self, children=children)

    def describe(self) -> dict[str, str]:
        """Return the tree's settings as the text that a saved position holds."""
        settings = {}
        for node in self.walk():
            values = {**node.set_keys(lambda key: key.saved), "kind": node.kind}
            if node.children:
                values["corpora"] = list(node.children)
            for name, value in values.items():
                if saved_form(value) not in (None, [None]):  # Leave out a lone path.
                    settings[f"`{name}` of {node.name}"] = str(saved_form(value))
        return settings


class _TextKeys(Node):
    """How text becomes tokens: for corpora of text, and for mixes to hand down."""

    tokenizer: TokenizerSetting | None = key(read_tokenizer, inherited=True)
    sampling: dict[str, float] | None = key(read_sampling, inherited=True)
    encoding: str | None = key(Value.text, inherited=True, for_table=True)
    preprocess: Sequence[Function | str] = key(read_preprocess, (), inherited=True)


_ADAPT: dict[str, Reader] = {
    "toward": lambda value: value.text("a split, as in valid or valid/news").strip(),
    "every": Value.integer,
    "rate": Value.number,
    "rows": Value.integer,
    "floor": Value.number,
}


def _read_adapt(value: Value) -> dict[str, Any]:
    """Return ``MixedDataset``'s argument ``adapt``. A split's name alone will do."""
    entries = value.entries(_ADAPT) if value.is_mapping else {"toward": value}
    if "toward" not in entries:
        raise value.error("`adapt` needs `toward`, as in {toward: valid}")
    settings = {name: _ADAPT[name](entry) for name, entry in entries.items()}
    with errors_from(value.where):
        Adapt.of(settings)
    return settings


class MixNode(_TextKeys):
    kind = "corpora"
    weight_by: str = key(one_of("rows", "tokens"), "rows")
    temperature: Schedule | None = key(read_schedule)
    adapt: dict[str, Any] | None = key(_read_adapt)
    schedule_by: str = key(one_of("epochs", "updates"), "epochs", inherited=True)
    max_passes: float | None = key(read_positive)

    @property
    def weighting_keys(self) -> list[str]:
        """Those of its own keys that make it a mix by weights, not by ratios."""
        names = ("weight_by", "temperature", "max_passes", "epoch_size", "adapt")
        return [name for name in names if self.has(name)]

    @property
    def is_weighted(self) -> bool:
        has_weights = any(node.has("weight") for node in self.children.values())
        return has_weights or bool(self.weighting_keys)


class _TableKeys(Settings):
    """How to parse a table: for ``records``, and for ``columns``."""

    header: bool | None = key(Value.flag, for_table=True)
    format: str | None = key(Value.text, for_table=True)
    delimiter: str | None = key(Value.text, for_table=True)
    decimal: str | None = key(Value.text, for_table=True)
    quoting: bool | None = key(Value.flag, for_table=True)
    skip_lines: int | None = key(read_count, for_table=True)


class Columns(_TableKeys):
    """A table with a row for each line of a corpus."""

    paths: list[Path] = key(read_paths, MISSING, name="file")
    encoding: str | None = key(Value.text, for_table=True)


def _read_columns(value: Value) -> Columns:
    return Columns.read(value) if value.is_mapping else Columns(paths=read_paths(value))


class StoredNode(Node):
    """A corpus whose rows are stored in files, so that a table can go with them."""

    columns: Columns | None = key(_read_columns, cached=False)
    conditions: dict[str | int, Any] | None = key(
        read_where, name="where", for_table=True
    )


class FolderNode(StoredNode):
    """A corpus that is one split of a data folder."""

    folder: Path
    split: str | None = key(Value.text)
    remap: bool = key(Value.flag, False)


class BinarizedNode(FolderNode):
    kind = "binarized"
    folder: Path = key(Value.path, MISSING, name="binarized")


class TaskNode(FolderNode):
    kind = "task"
    folder: Path = key(Value.path, MISSING, name="task")
    label_dir: Path | None = key(Value.path)


class FilesNode(_TextKeys, StoredNode):
    """A corpus whose text is read from files, tokenised and cached."""

    paths: list[Path] | dict[str, list[Path]]


def _read_text_paths(value: Value) -> list[Path] | dict[str, list[Path]]:
    """Return the paths without their suffixes, or else each field's own files."""
    entries = value.entries() if value.is_mapping else {}
    # YAML takes the placeholder {source}, without quotes, for a mapping too.
    if all(entry.is_empty for entry in entries.values()):
        return read_paths(value)
    return {field: read_paths(entry) for field, entry in entries.items()}


class TextNode(FilesNode):
    kind = "text"
    paths: list[Path] | dict[str, list[Path]] = key(
        _read_text_paths, MISSING, name="text"
    )


class RecordsNode(FilesNode, _TableKeys):
    kind = "records"
    paths: list[Path] = key(read_paths, MISSING, name="records")
    fields: Mapping[str, Column] | None = key(read_fields)
    audio_dir: Path | None = key(Value.path)
    turns: Mapping[str, str] | None = key(read_turns)
    labels: list[str] | Path | None = key(read_labels)
    # Not saved: the data's checksum shows its effect, and a run from a release without
    # documents has to add it in order to resume.
    documents: bool | None = key(Value.flag, saved=False)
    bad_rows: str | None = key(one_of("error", "skip"), for_table=True)

    @property
    def has_chats(self) -> bool:
        return MESSAGES in (self.fields or ())

    @property
    def table_options(self) -> dict[str, Any]:
        """The keyword arguments for ``RecordDataset``."""
        return self.set_keys(lambda key: key.for_table)


def _read_length_range(value: Value) -> tuple[int, int]:
    bounds = [item.integer() for item in one_or_more(value)]
    if len(bounds) > 2 or bounds[0] > bounds[-1]:
        raise value.error("`length` must be [least, greatest]")
    return bounds[0], bounds[-1]


class Synthetic(Settings):
    rows: int | None = key(Value.integer)
    length: tuple[int, int] = key(_read_length_range, MISSING)
    kind: str = key(one_of(*synthetic_tokens.KINDS), "copy")
    seed: int = key(read_count, 1)


class SyntheticNode(Node):
    kind = "synthetic"
    synthetic: Synthetic = key(Synthetic.read, MISSING)


class PythonNode(Node):
    kind = "python"
    function: Function = key(read_function, MISSING, name="python")
    args: Any = key(Value.plain)
    tokenizer: TokenizerSetting | None = key(read_tokenizer, inherited=True)


KINDS: dict[str, type[Node]] = {
    cls.kind: cls
    for cls in (
        MixNode,
        BinarizedNode,
        TextNode,
        RecordsNode,
        SyntheticNode,
        TaskNode,
        PythonNode,
    )
}
