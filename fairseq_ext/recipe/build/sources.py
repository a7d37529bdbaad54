"""Opening the corpus that a node names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary

from fairseq_ext.cache.fingerprint import file_digest
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.hashing import key_of
from fairseq_ext.datasets.combine.zip import ZipDataset
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.datasets.sources.records import RecordDataset
from fairseq_ext.datasets.sources.stream import StreamDataset
from fairseq_ext.datasets.sources.synthetic_tokens import SyntheticTokens
from fairseq_ext.datasets.sources.text import TextDataset, Texts
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.formats.texts import FileText
from fairseq_ext.recipe.build import preprocessed
from fairseq_ext.recipe.build.files import open_records, text_files, text_prefixes
from fairseq_ext.recipe.build.raw_corpus import Original, Unread
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.recipe.build.tokenizing import first_lines
from fairseq_ext.recipe.functions import arguments, resolve
from fairseq_ext.recipe.nodes import (
    BinarizedNode,
    FilesNode,
    Node,
    Pair,
    PythonNode,
    RecordsNode,
    SyntheticNode,
    TaskNode,
    TextNode,
    split_kind,
)
from fairseq_ext.tokenizers import SpaceTokenizer, Tokenizer


class Sources:
    """Opens the corpora of one split."""

    def __init__(self, schema: Schema, split: str) -> None:
        self._schema, self._split, self._seed = schema, split, schema.inputs.seed
        self._kind = split_kind(split) or split

    def _pair(self, node: Node) -> Pair | None:
        """Return a node's languages, having checked that the task can read it."""
        schema = self._schema
        if node.kind not in schema.kinds:
            kinds = ", ".join(f"`{kind}`" for kind in schema.kinds)
            raise ValueError(f"this task cannot read `{node.kind}`. It takes {kinds}")
        if node.pair and schema.pair is None:
            raise ValueError("`pair` is for translation tasks. Remove it")
        return node.pair or schema.pair

    def open(self, node: Node) -> Corpus:
        pair = self._pair(node)
        match node:
            case BinarizedNode():
                original = self.binarized(node, pair)
            case TextNode():
                original = self.text(node, pair)
            case RecordsNode():
                original = self.records(node, pair)
            case SyntheticNode():
                rows = self.synthetic(node)
                return Corpus(rows, node, pair, rows)
            case TaskNode():
                rows = self._stock(node, pair)
                return Corpus(rows, node, pair, rows, is_finished=True)
            case PythonNode():
                rows, is_finished = self._as_fields(self.python(node), node)
                return Corpus(rows, node, pair, rows, is_finished)
        documents = self._has_documents(node)
        return Corpus(
            original.rows,
            node,
            pair,
            original.rows,
            original=original,
            has_documents=documents,
        )

    def fill(self, node: TextNode | RecordsNode) -> Original:
        """Cache the text of a node. Labels are left out: they depend on other nodes."""
        pair = self._pair(node)
        if isinstance(node, TextNode):
            return self.text(node, pair)
        return self._columns(node, open_records(node, type(self._schema), pair), {})

    def text_groups(self, node: TextNode) -> dict[Path, list[Path]]:
        """Return each prefix of a ``text`` node, with its one or two files."""
        pair = self._pair(node)
        groups = zip(*self._text_files(node, pair).values(), strict=True)
        return dict(
            zip(map(Path, text_prefixes(node, pair)), map(list, groups), strict=True)
        )

    def _text_files(self, node: TextNode, pair: Pair | None) -> dict[str, list[Path]]:
        fields = self._schema.fields
        return text_files(node, fields, pair, needs_target=self._kind != "test")

    def _has_documents(self, node: Node) -> bool:
        if not isinstance(node, RecordsNode):
            return False
        is_possible = self._schema.break_mode is not None
        if node.documents and not is_possible:
            raise ValueError("`documents` is for language models. Remove it")
        if node.documents is None:
            return is_possible and not self._schema.inputs.records_are_lines
        return node.documents

    def binarized(self, node: BinarizedNode, pair: Pair | None) -> Original:
        folder, split = node.folder, node.split or self._kind
        is_default = node.split is None and split == "train"
        if is_default and preprocessed.find_prefix(folder, "train1", pair):
            raise ValueError(
                f"{folder} holds train1 as well as train, and would be read only in "
                "part. List each as a corpus, with `split: train`, `split: train1` "
                "and so on"
            )
        sides = {}
        files: list[Any] = []
        for side, field in enumerate(self._schema.fields):
            prefix = preprocessed.find_prefix(folder, split, pair, side)
            if prefix is None and side and self._kind == "test":
                continue  # There is nothing to compare translations with.
            if prefix is None:
                raise preprocessed.missing(folder, split, pair, side)
            dictionary = preprocessed.dictionary_path(folder, pair, side)
            remap = node.remap
            sides[field] = preprocessed.open_side(
                self._schema, field, prefix, dictionary, remap=remap
            )
            files += [f"{prefix}.bin", f"{prefix}.idx", *[dictionary] * remap]

        def content() -> Any:
            # What `remap` merges into <unk> depends on the task's dictionary too.
            ours = [self._schema.symbols(f).key(None, None) for f in sides if remap]
            return [[file_digest(Path(f)) for f in files if Path(f).exists()], ours]

        return Original(ZipDataset(sides), content)

    def _tokenizer(
        self, node: Node, field: str, sample: Callable[[], list[str]]
    ) -> Tokenizer:
        return self._schema.tokenizers.choose(node, field, self._pair(node), sample)

    def _tokenized(
        self, node: FilesNode, texts: dict[str, Texts]
    ) -> dict[str, TextDataset]:
        options: dict[str, Any] = {
            "transforms": [resolve(f) for f in node.preprocess],
            "sampling": node.sampling,
        }

        def side(field: str) -> TextDataset:
            text, symbols = texts[field], self._schema.symbols(field)
            tokenizer = self._tokenizer(node, field, partial(first_lines, text.parts))
            return TextDataset(text, symbols, tokenizer=tokenizer, **options)

        return dict(zip(texts, shared_map(side, texts), strict=True))

    def text(self, node: TextNode, pair: Pair | None) -> Original:
        files, encoding = self._text_files(node, pair), node.encoding
        texts = {
            field: Texts([FileText(path, encoding) for path in paths])
            for field, paths in files.items()
        }
        sides = self._tokenized(node, texts)
        if len(sides) == 2:
            # File by file: equal totals could hide two faults that cancel out.
            source, target = (side.origin.counts for side in sides.values())
            for ours, theirs, *paths in zip(
                source, target, *files.values(), strict=True
            ):
                if ours != theirs:
                    raise ValueError(
                        f"{paths[0]} has {ours:,} lines, but {paths[1]} has "
                        f"{theirs:,}. The two need a line for each pair"
                    )
        return _original(ZipDataset(sides), texts, sides)

    def records(self, node: RecordsNode, pair: Pair | None) -> Original:
        table = open_records(node, type(self._schema), pair)
        labels = self._schema.labels(node, table)
        if labels is None and node.labels is not None:
            raise ValueError("`labels` is for classification. Remove it")
        return self._columns(node, table, {} if labels is None else {"label": labels})

    def _columns(
        self, node: RecordsNode, table: RecordDataset, others: dict[str, DatasetView]
    ) -> Original:
        texts = {
            field: Texts(table.texts(field), table.origin, self._has_documents(node))
            for field in self._schema.fields
            if field in table.fields
        }
        sides = self._tokenized(node, texts)
        rows, drops = ZipDataset({**sides, **others}), table.drops(1)
        return _original(Unread(rows, drops) if drops else rows, texts, sides)

    def synthetic(self, node: SyntheticNode) -> DatasetView:
        schema, options = self._schema, node.synthetic
        if options.rows is None and node.epoch_size is None:
            raise ValueError("`synthetic` needs `rows`, or an `epoch_size` beside it")
        ordinary = [schema.words(field).ordinary for field in schema.fields]
        symbols = np.intersect1d(ordinary[0], ordinary[-1])
        if not len(symbols):
            raise ValueError("the dictionary has no words to make rows from")
        return SyntheticTokens(
            schema.fields,
            symbols,
            schema.dictionary(schema.fields[0]).eos(),
            kind=options.kind,
            length=options.length,
            rows=options.rows,
            epoch_size=None if options.rows else node.epoch_size,
            key=key_of(options.seed, self._split, node.name),
        )

    def _stock(self, node: TaskNode, pair: Pair | None) -> DatasetView:
        split = node.split or self._kind
        dataset = self._schema.load_folder(node, split, pair)
        rows = as_view(dataset, seed=key_of(self._seed, node.name))
        return self._schema.from_stock(rows)

    def python(self, node: PythonNode) -> DatasetView:
        args, kwargs = arguments(node.args)
        function = self._schema.inputs.bind(resolve(node.function))
        make = partial(function, self._split, *args, **kwargs)
        made = make()
        rows = as_view(made, seed=key_of(self._seed, node.name))
        if not rows.traits.unsized:
            return rows
        if node.epoch_size is None:
            raise ValueError(
                f"{node.function.name} returns a source of unknown size. Say "
                "how many of its rows make an epoch, with `epoch_size`"
            )
        source = make if isinstance(made, Iterator) else rows
        return StreamDataset(source, epoch_size=node.epoch_size)

    def _as_fields(self, rows: DatasetView, node: Node) -> tuple[DatasetView, bool]:
        """Give a user's rows the task's fields, if they hold text or lists of ids."""
        fields = self._schema.fields
        if not fields or not len(rows):
            return rows, True
        [first] = rows.fetch(np.zeros(1, np.int64), 1)
        if not isinstance(first, Mapping):
            if len(fields) > 1:
                raise ValueError(
                    f"its samples must be dicts with the fields {', '.join(fields)}, "
                    f"but the first is {str(first)[:60]!r}"
                )
            rows, first = ZipDataset({fields[0]: rows}), {fields[0]: first}
        if fields[0] not in first or (len(fields) == 1 and "target" in first):
            return rows, True
        present = [field for field in fields if first.get(field) is not None]
        if not all(isinstance(first[field], torch.Tensor) for field in present):
            dictionaries = {field: self._schema.dictionary(field) for field in present}
            tokenizers = {
                field: self._tokenizer(node, field, partial(_first_values, rows, field))
                for field in present
                if isinstance(first[field], str)
            }
            encode = _Encode(dictionaries, tokenizers)
            rows = rows.map(encode, lengths="measure", batched=True)
        return rows, False


def _original(
    rows: DatasetView, texts: dict[str, Texts], sides: dict[str, TextDataset]
) -> Original:
    parts = {field: side.parts for field, side in texts.items()}

    def content() -> Any:
        text = [[part.content for part in side] for side in parts.values()]
        # The checksum covers the labels.
        return [text, [side.entries for side in sides.values()], rows.checksum(1)]

    return Original(rows, content, parts)


def _first_values(rows: DatasetView, field: str) -> list[str]:
    return [sample[field] for sample in rows.fetch(np.arange(min(len(rows), 100)), 1)]


class _Encode:
    """Turns fields of text, or lists of ids, into tensors."""

    def __init__(
        self, dictionaries: dict[str, Dictionary], tokenizers: dict[str, Tokenizer]
    ) -> None:
        self._dictionaries, self._tokenizers = dictionaries, tokenizers

    def __call__(self, samples: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
        encoded: list[dict[str, Any]] = [{} for _ in samples]
        for field, dictionary in self._dictionaries.items():
            values = [sample[field] for sample in samples]
            if isinstance(values[0], str):
                tokenizer = self._tokenizers.get(field) or SpaceTokenizer()
                values = [
                    [*map(dictionary.index, tokens), dictionary.eos()]
                    for tokens in tokenizer.split(values)
                ]
            for sample, value in zip(encoded, values, strict=True):
                sample[field] = torch.as_tensor(value, dtype=torch.long)
        for sample, given in zip(encoded, samples, strict=True):
            if "label" in given:
                sample["label"] = given["label"]
        return encoded
