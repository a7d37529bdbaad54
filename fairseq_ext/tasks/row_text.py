"""Spelling out a task's rows, as its model sees them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.planning.figures import is_text
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.workers import Job, read

#: What fairseq's datasets put in a sample beside its content.
_BOOKKEEPING = ("id", "nsentences", "ntokens", "net_input.src_lengths")


def readable(task: RecipeTask, field: str, ids: list[int]) -> str:
    """Return the symbols of some ids. GPT-2's are numbers, so they are made text."""
    try:
        dictionary, codec = task.ext_schema.dictionary(field), task.ext_card.codec
    except ValueError:  # A field of the user's own may have no dictionary.
        return " ".join(map(str, ids))
    symbols = [dictionary[index] for index in ids if index != dictionary.pad()]
    if codec is None:
        return " ".join(symbols)
    # Tags and special symbols stay apart from the runs of numbers between them.
    runs = itertools.groupby(symbols, str.isdecimal)
    return " ".join(codec.tokenizer.side(field).readable(list(run)) for _, run in runs)


def batch_texts(
    task: RecipeTask, view: DatasetView, rows: np.ndarray, epoch: int, seed: int
) -> list[dict[str, str]]:
    """Return each field of a batch's rows, with the noise that training gave them."""
    schema = task.ext_schema
    corpus = list(view.corpora.values())[view.corpus_of(rows[:1], epoch)[0]]
    # Only the labels of audio are read. No batch has both audio and plain text.
    if schema.units_per_second and not is_text(corpus, epoch):
        each = (schema.read_tokens(view, row, epoch) for row in rows[:, None])
        return [
            {field: _text(task, field, tokens.row(0)) for field, tokens in fields}
            for fields in each
        ]
    samples = read(view, Job(epoch, seed, [rows])).samples or ()
    return [_sample_text(task, sample) for sample in samples]


def _sample_text(task: RecipeTask, sample: Any) -> dict[str, str]:
    if hasattr(sample, "__dataclass_fields__"):
        sample = vars(sample)
    elif isinstance(sample, tuple):
        sample = dict(enumerate(sample))
    fields = sample if isinstance(sample, Mapping) else {"source": sample}
    named = {
        str(f).replace("net_input.src_tokens", "source"): fields[f] for f in fields
    }
    return {
        field: _text(task, field, value)
        for field, value in named.items()
        if field not in _BOOKKEEPING and value is not None
    }


def _text(task: RecipeTask, field: str, value: Any) -> str:
    if not isinstance(value, torch.Tensor | np.ndarray):
        return str(value)
    array, schema = np.asarray(value), task.ext_schema
    if field == "label" and schema.has_labels():
        return schema.label_text(array.tolist())
    if array.ndim == 1 and array.dtype.kind in "iu":
        return readable(task, field, array.tolist()).removesuffix("</s>").strip(" ")
    return str(array.item()) if array.size == 1 else f"an array of {array.shape}"
