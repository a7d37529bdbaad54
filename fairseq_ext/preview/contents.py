"""What the rows hold: unknown tokens, examples, and leaks into validation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fairseq_ext.core.lengths import blocks
from fairseq_ext.core.ragged import offsets_of, ranges
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.tasks.unknowns import (
    Unknowns,
    evenly,
    is_costly,
    read_tokens,
    token_fields,
    warnings_for,
)

_EXAMPLES = 3
#: How many rows of a corpus are read for the unknown rate, by array code or otherwise.
_READ_ROWS = {False: 200_000, True: 200}
_STEP = 4096


def read_contents(
    task: Any, view: DatasetView, name: str, indices: np.ndarray, epoch: int
) -> dict[str, Any]:
    """Return the unknown-token rate of a corpus's rows, and a few of them decoded."""
    schema, split = task.ext_schema, getattr(view, "name", None)
    read = indices[evenly(len(indices), _READ_ROWS[is_costly(schema, view)])]
    found = Unknowns(schema, view, read, epoch)
    # The rows are in order of length, so these run from short to long.
    shown = np.unique(np.linspace(0.2, 0.8, _EXAMPLES) * len(indices) // 1).astype(
        np.int64
    )
    return {
        "unknown_rate": found.rate,
        "warnings": warnings_for(task, split, name, view.corpora[name], found),
        "examples": [
            _decoded(schema, view, indices[[at]], epoch) for at in shown if len(indices)
        ],
    }


def _decoded(
    schema: Schema, view: DatasetView, row: np.ndarray, epoch: int
) -> dict[str, str]:
    shown = {}
    for field, dictionary, column in read_tokens(schema, view, row, epoch):
        ids = [i for i in column.row(0).tolist() if i != dictionary.pad()]
        shown[field] = " ".join(dictionary[i] for i in ids)
    if not schema.reads_label_files:
        [sample] = view.fetch(row, epoch)
        if isinstance(sample, dict) and "label" in sample:
            label = torch.as_tensor(sample["label"]).tolist()
            shown["label"] = schema.label_text(label)
    return shown


def _mixed(words: np.ndarray) -> np.ndarray:
    for odd in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        words = (words ^ (words >> np.uint64(29))) * np.uint64(odd)
    return words ^ (words >> np.uint64(32))


def _hashes(rows: DatasetView) -> Iterator[np.ndarray]:
    """Yield a 64-bit hash of each row that is not blank, alike for a swapped pair."""
    for indices in blocks(0, len(rows), _STEP):
        total, filled = np.zeros(len(indices), np.uint64), np.zeros(len(indices), bool)
        for _, column in token_fields(rows.fetch(indices, 1)):
            # A token is hashed with its place, and a row is the sum of its tokens.
            places = ranges(np.ones_like(column.lengths), column.lengths) << 32
            sums = _mixed((places + column.flat()).astype(np.uint64)).cumsum()
            bounds = np.concatenate([np.zeros(1, np.uint64), sums])
            total += _mixed(np.diff(bounds[offsets_of(column.lengths)]))
            filled |= column.lengths > 1
        yield total[filled]


def rows_in_training(
    training: Sequence[Corpus], held_out: Mapping[str, Sequence[Corpus]]
) -> dict[str, int | None]:
    """Count each split's rows that training has too, before any map.

    The count is None where only a stock loader's finished samples can be had.
    """

    def is_readable(corpus: Corpus) -> bool:
        return not corpus.is_finished or corpus.pair is not None

    empty = [np.empty(0, np.uint64)]
    wanted = {
        split: np.concatenate(empty + [h for c in corpora for h in _hashes(c.rows)])
        for split, corpora in held_out.items()
        if all(map(is_readable, [*corpora, *training]))
    }
    known = np.unique(np.concatenate(empty + list(wanted.values())))
    seen = np.zeros(len(known), bool)
    used = (
        {c.rows for c in training if c.node.options.get("ratio", 1)}
        if len(known)
        else ()
    )
    for hashes in (hashes for rows in used for hashes in _hashes(rows)):
        at = known.searchsorted(hashes).clip(max=len(known) - 1)
        seen[at[known[at] == hashes]] = True
    return {
        split: int(seen[known.searchsorted(wanted[split])].sum())
        if split in wanted
        else None
        for split in held_out
    }
