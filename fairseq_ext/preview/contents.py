"""What the rows hold: unknown tokens, examples, and leaks into validation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fairseq_ext.core.lengths import BARE, blocks
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.recipe.schema import Corpus, Schema
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column

_EXAMPLES = 3
#: How many rows of a corpus are read for the unknown rate, by array code or otherwise.
_READ_ROWS = {False: 200_000, True: 200}
_TEXT_FIELDS = ("source", "target", "input0", "input1", BARE, "net_input.src_tokens")
_STEP = 4096


def _token_fields(samples: Samples) -> Iterator[tuple[str, Ragged]]:
    if len(samples) and hasattr(samples[0], "__dataclass_fields__"):
        samples = [vars(sample) for sample in samples]
    rows: Rows = as_rows(samples)
    for field in (name for name in _TEXT_FIELDS if name in rows.columns):
        try:
            yield field, token_column(rows, field)
        except ValueError:  # Audio, or a target that is absent.
            continue


def read_contents(
    schema: Schema, view: DatasetView, indices: np.ndarray, epoch: int
) -> dict[str, Any]:
    """Return the unknown-token rate of some rows, and a few of them decoded."""
    picks = np.linspace(
        0, len(indices) - 1, min(len(indices), _READ_ROWS[view.traits.runs_user_code])
    )
    read = indices[picks.astype(np.int64)]
    unknown = tokens = 0
    for part in blocks(0, len(read), _STEP):
        for field, column in _token_fields(view.fetch(read[part], epoch)):
            if dictionary := _dictionary(schema, field):
                unknown += int((column.flat() == dictionary.unk()).sum())
                tokens += int((column.flat() != dictionary.pad()).sum())
    # The rows are in order of length, so these run from short to long.
    shown = np.unique(np.linspace(0.2, 0.8, _EXAMPLES) * len(indices) // 1).astype(
        np.int64
    )
    examples = [
        _decoded(schema, view.fetch(indices[[at]], epoch))
        for at in shown
        if len(indices)
    ]
    return {"unknown_rate": unknown / tokens if tokens else None, "examples": examples}


def _dictionary(schema: Schema, field: str) -> Any:
    try:
        return schema.dictionary(field)
    except ValueError:
        return None


def _decoded(schema: Schema, samples: Samples) -> dict[str, str]:
    shown = {}
    for field, column in _token_fields(samples):
        if dictionary := _dictionary(schema, field):
            ids = [i for i in column.row(0).tolist() if i != dictionary.pad()]
            shown[field] = " ".join(dictionary[i] for i in ids)
    sample = samples[0]
    if isinstance(sample, dict) and "label" in sample:
        shown["label"] = schema.label_text(torch.as_tensor(sample["label"]).tolist())
    return shown


def _mixed(words: np.ndarray) -> np.ndarray:
    for odd in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        words = (words ^ (words >> np.uint64(29))) * np.uint64(odd)
    return words ^ (words >> np.uint64(32))


def _hashes(rows: DatasetView) -> Iterator[np.ndarray]:
    """Yield a 64-bit hash of each row that is not blank, alike for a swapped pair."""
    for indices in blocks(0, len(rows), _STEP):
        total, filled = np.zeros(len(indices), np.uint64), np.zeros(len(indices), bool)
        for _, column in _token_fields(rows.fetch(indices, 1)):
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
