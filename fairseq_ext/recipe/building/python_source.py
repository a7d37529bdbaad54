"""Opening a ``python`` node: the dataset that a user's function returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch

from fairseq_ext.core.hashing import key_of
from fairseq_ext.corpus.foreign.adapter import as_corpus, as_view
from fairseq_ext.corpus.sources.stream import StreamDataset
from fairseq_ext.corpus.sources.text import encoded_fields
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.zipped import ZipDataset
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.recipe.functions import arguments, resolve
from fairseq_ext.recipe.nodes import Pair, PythonNode
from fairseq_ext.tokenizers import SpaceTokenizer, Tokenizer
from fairseq_ext.tokenizers.encoder import Encoder

#: How many samples show whether the text has been tokenised already.
_SAMPLED_ROWS = 100


def open_python(
    node: PythonNode, schema: Schema, pair: Pair | None, split: str
) -> RecipeCorpus:
    """Return the function's rows, with the task's fields as tensors of ids.

    Samples that do not have the task's fields are taken to be its finished ones.
    """
    rows, fields = as_corpus(_call(node, schema, split)), schema.fields
    if not fields or schema.reads_audio or not len(rows):
        return RecipeCorpus(rows, node, pair, is_finished=True)
    [first] = rows.fetch(np.zeros(1, np.int64), 1)
    if not isinstance(first, Mapping):
        if len(fields) > 1:
            raise ValueError(
                f"its samples must be dicts with the fields {', '.join(fields)}, "
                f"but the first is {str(first)[:60]!r}"
            )
        rows, first = ZipDataset({fields[0]: rows}), {fields[0]: first}
    # A language model's own samples have a `target` beside their one field.
    if fields[0] not in first or (len(fields) == 1 and "target" in first):
        return RecipeCorpus(rows, node, pair, is_finished=True)
    present = [field for field in fields if first.get(field) is not None]
    if all(isinstance(first[field], torch.Tensor) for field in present):
        return RecipeCorpus(rows, node, pair)
    encoders = {}
    for field in present:
        tokenizer: Tokenizer = SpaceTokenizer()
        if isinstance(first[field], str):
            sample = partial(_first_texts, rows, field)
            tokenizer = schema.tokenizers.choose(node, field, pair, sample)
        encoders[field] = Encoder(schema.symbols(field), tokenizer)
    return RecipeCorpus(as_corpus(encoded_fields(rows, encoders)), node, pair)


def _call(node: PythonNode, schema: Schema, split: str) -> DatasetView:
    args, kwargs = arguments(node.args)
    make = partial(schema.inputs.bind(resolve(node.function)), split, *args, **kwargs)
    made = make()
    rows = as_view(made, seed=key_of(schema.inputs.seed, node.name))
    if not rows.traits.unsized:
        return rows
    if node.epoch_size is None:
        raise ValueError(
            f"{node.function.name} returns a source of unknown size. Say how many of "
            "its rows make an epoch, with `epoch_size`"
        )
    # An iterator can be read only once, so the stream calls the function again.
    source = make if isinstance(made, Iterator) else rows
    return StreamDataset(source, epoch_size=node.epoch_size)


def _first_texts(rows: DatasetView, field: str) -> list[str]:
    first = np.arange(min(len(rows), _SAMPLED_ROWS))
    return [sample[field] for sample in rows.fetch(first, 1)]
