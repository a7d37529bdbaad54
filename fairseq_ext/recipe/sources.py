"""Opening the corpus that a node names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary

from fairseq_ext.core.hashing import key_of
from fairseq_ext.datasets.combine.zip import ZipDataset
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.datasets.sources.stream import StreamDataset
from fairseq_ext.datasets.sources.synthetic_tokens import SyntheticTokens
from fairseq_ext.datasets.sources.text import TextDataset
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.readers.tokenizers import Tokenizer
from fairseq_ext.recipe import preprocessed
from fairseq_ext.recipe.files import open_records, text_files, tokenizer_of
from fairseq_ext.recipe.functions import arguments, resolve
from fairseq_ext.recipe.nodes import Node, Pair, split_kind
from fairseq_ext.recipe.schema import Corpus, Schema


class Sources:
    """Opens the corpora of one split. Each kind of node has the method of its name."""

    def __init__(self, schema: Schema, split: str, seed: int) -> None:
        self._schema, self._split, self._seed = schema, split, seed
        self._kind = split_kind(split) or split
        self._tokenizers: dict[str, Tokenizer] = {}

    def open(self, node: Node) -> Corpus:
        schema = self._schema
        if node.kind not in schema.kinds:
            kinds = ", ".join(f"`{kind}`" for kind in schema.kinds)
            raise ValueError(f"this task cannot read `{node.kind}`. It takes {kinds}")
        if "pair" in node.options and schema.pair is None:
            raise ValueError("`pair` is for translation tasks. Remove it")
        pair = node.options.get("pair", schema.pair)
        rows = getattr(self, node.kind)(node, pair)
        is_finished = node.kind == "task"
        if node.kind == "python":
            rows, is_finished = self._as_fields(rows, node)
        return Corpus(rows, node, pair, is_finished)

    def binarized(self, node: Node, pair: Pair | None) -> DatasetView:
        folder, split = node.options["binarized"], node.options.get("split", self._kind)
        is_default = "split" not in node.options and split == "train"
        if is_default and preprocessed.find_prefix(folder, "train1", pair):
            raise ValueError(
                f"{folder} holds train1 as well as train, and would be read only in "
                "part. List each as a corpus, with `split: train`, `split: train1` "
                "and so on"
            )
        sides = {}
        for side, field in enumerate(self._schema.fields):
            prefix = preprocessed.find_prefix(folder, split, pair, side)
            if prefix is None and side and self._kind == "test":
                continue  # There is nothing to compare translations with.
            if prefix is None:
                raise preprocessed.missing(folder, split, pair, side)
            dictionary = preprocessed.dictionary_path(folder, pair, side)
            remap = node.options.get("remap", False)
            sides[field] = preprocessed.open_side(
                self._schema, field, prefix, dictionary, remap=remap
            )
        return ZipDataset(sides)

    def _tokenizer(self, node: Node) -> Tokenizer:
        spec = node.options.get("tokenizer")
        if repr(spec) not in self._tokenizers:
            self._tokenizers[repr(spec)] = tokenizer_of(spec)
        return self._tokenizers[repr(spec)]

    def _text_options(self, node: Node) -> dict[str, Any]:
        return {
            "tokenizer": self._tokenizer(node),
            "transforms": [resolve(f) for f in node.options.get("preprocess", ())],
            "sampling": node.options.get("sampling"),
        }

    def text(self, node: Node, pair: Pair | None) -> DatasetView:
        schema, encoding = self._schema, node.options.get("encoding")
        files = text_files(node, schema.fields, pair, needs_target=self._kind != "test")
        options = {**self._text_options(node), "encoding": encoding}
        sides = {
            field: TextDataset(paths, schema.dictionary(field), **options)
            for field, paths in files.items()
        }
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
        return ZipDataset(sides)

    def records(self, node: Node, pair: Pair | None) -> DatasetView:
        schema, options = self._schema, self._text_options(node)
        table = open_records(node, type(schema))
        fields: dict[str, DatasetView] = {
            field: TextDataset.from_column(
                table, field, schema.dictionary(field), **options
            )
            for field in schema.fields
            if field in table.fields
        }
        labels = schema.labels(node, table)
        if labels is None and "labels" in node.options:
            raise ValueError("`labels` is for classification. Remove it")
        return ZipDataset(fields if labels is None else {**fields, "label": labels})

    def synthetic(self, node: Node, pair: Pair | None) -> DatasetView:
        schema, options = self._schema, node.options["synthetic"]
        if "rows" not in options and "epoch_size" not in node.options:
            raise ValueError("`synthetic` needs `rows`, or an `epoch_size` beside it")
        ordinary = [schema.words(field).ordinary for field in schema.fields]
        symbols = np.intersect1d(ordinary[0], ordinary[-1])
        if not len(symbols):
            raise ValueError("the dictionary has no words to make rows from")
        return SyntheticTokens(
            schema.fields,
            symbols,
            schema.dictionary(schema.fields[0]).eos(),
            kind=options.get("kind", "copy"),
            length=options["length"],
            rows=options.get("rows"),
            epoch_size=None if "rows" in options else node.options["epoch_size"],
            key=key_of(options.get("seed", 1), self._split, node.name),
        )

    def task(self, node: Node, pair: Pair | None) -> DatasetView:
        folder, split = node.options["task"], node.options.get("split", self._kind)
        dataset = self._schema.task.load_folder(folder, split, pair)
        rows = as_view(dataset, seed=key_of(self._seed, node.name))
        return self._schema.from_stock(rows)

    def python(self, node: Node, pair: Pair | None) -> DatasetView:
        args, kwargs = arguments(node.options.get("args"))
        function = resolve(node.options["python"])
        make = partial(function, self._schema.task, self._split, *args, **kwargs)
        made = make()
        rows = as_view(made, seed=key_of(self._seed, node.name))
        if not rows.traits.unsized:
            return rows
        if "epoch_size" not in node.options:
            raise ValueError(
                f"{node.options['python'].name} returns a source of unknown size. Say "
                "how many of its rows make an epoch, with `epoch_size`"
            )
        source = make if isinstance(made, Iterator) else rows
        return StreamDataset(source, epoch_size=node.options["epoch_size"])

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
            has_text = any(isinstance(first[field], str) for field in present)
            spec = node.options.get("tokenizer") if has_text else None
            encode = _Encode(dictionaries, tokenizer_of(spec))
            rows = rows.map(encode, lengths="measure", batched=True)
        return rows, False


class _Encode:
    """Turns fields of text, or lists of ids, into tensors."""

    def __init__(
        self, dictionaries: dict[str, Dictionary], tokenizer: Tokenizer
    ) -> None:
        self._dictionaries, self._tokenizer = dictionaries, tokenizer

    def __call__(self, samples: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
        encoded: list[dict[str, Any]] = [{} for _ in samples]
        for field, dictionary in self._dictionaries.items():
            values = [sample[field] for sample in samples]
            if isinstance(values[0], str):
                values = [
                    [*map(dictionary.index, tokens), dictionary.eos()]
                    for tokens in self._tokenizer.split(values)
                ]
            for sample, value in zip(encoded, values, strict=True):
                sample[field] = torch.as_tensor(value, dtype=torch.long)
        for sample, given in zip(encoded, samples, strict=True):
            if "label" in given:
                sample["label"] = given["label"]
        return encoded
