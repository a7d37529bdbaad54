"""What a corpus's rows hold: unknown tokens, examples, and what changed them."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.preview.effects import effects_of
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.row_text import readable
from fairseq_ext.tasks.unknowns import (
    Unknowns,
    evenly,
    is_costly,
    read_tokens,
    warnings_for,
)

#: Where the examples lie among a corpus's rows, which are in order of length.
_EXAMPLE_PLACES = (0.2, 0.5, 0.8)
#: The rows of a corpus that are read for the unknown rate; fewer if Python makes each.
_READ_ROWS, _COSTLY_ROWS = 200_000, 200


def read_contents(
    task: RecipeTask, view: DatasetView, name: str, indices: np.ndarray, epoch: int
) -> dict[str, Any]:
    """Return the figures that need a corpus's rows to be read, not only measured."""
    schema, split = task.ext_schema, getattr(view, "name", None)
    most = _COSTLY_ROWS if is_costly(schema, view) else _READ_ROWS
    found = Unknowns(schema, view, indices[evenly(len(indices), most)], epoch)
    places = sorted({int(share * len(indices)) for share in _EXAMPLE_PLACES})
    shown = indices[places] if len(indices) else indices
    effects = effects_of(view, indices, epoch, partial(readable, task))
    return {
        "unknown_rate": found.rate,
        "warnings": warnings_for(schema, split, name, view.corpora[name], found),
        "examples": [_decoded_row(task, view, row, epoch) for row in shown],
        "changes": [effect._asdict() for effect in effects],
    }


def _decoded_row(
    task: RecipeTask, view: DatasetView, row: int, epoch: int
) -> dict[str, str]:
    """Return each field of one row as text."""
    schema, rows, shown = task.ext_schema, np.array([row]), {}
    for field, _, column in read_tokens(schema, view, rows, epoch):
        shown[field] = readable(task, field, column.row(0).tolist())
    if not schema.reads_audio:
        [sample] = view.fetch(rows, epoch)
        if isinstance(sample, dict) and "label" in sample:
            label = torch.as_tensor(sample["label"]).tolist()
            shown["label"] = schema.label_text(label)
    return shown
