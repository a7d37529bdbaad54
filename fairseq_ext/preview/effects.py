"""What each of a corpus's changes and maps does: the share of rows, and an example."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.lengths import blocks, evenly
from fairseq_ext.corpus.record import record_of
from fairseq_ext.corpus.steps import Step
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.rows import Sample
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import digest

#: How many rows a map is tried on: array code, and a user's function.
_TRIED_ROWS, _TRIED_BY_USER_CODE = 4000, 200
_STEP = 1000

#: From a field and its token ids to text.
Spell = Callable[[str, list[int]], str]


class Effect(NamedTuple):
    """One change or map. ``before`` and ``after`` are empty if it touched no row."""

    name: str
    share: float
    before: dict[str, str]
    after: dict[str, str]


def effects_of(
    view: DatasetView, indices: np.ndarray, epoch: int, spell: Spell
) -> list[Effect]:
    """Return the effects on one corpus's rows, in the order in which they apply.

    A change to text is counted over all variants and all rows of the files. A map is
    tried on a sample of ``indices``, which are rows of ``view`` from that corpus.
    """
    most = _TRIED_BY_USER_CODE if view.traits.runs_user_code else _TRIED_ROWS
    return list(_effects(view, _sampled(indices, most), epoch, spell))


def _sampled(indices: np.ndarray, most: int) -> np.ndarray:
    return indices[evenly(len(indices), most)].astype(np.int64)


def _effects(
    view: DatasetView, indices: np.ndarray, epoch: int, spell: Spell
) -> Iterator[Effect]:
    if not len(indices) or view.traits.unsized:
        return
    for number, rows in view.needs(indices, epoch):
        yield from _effects(
            view.children[number], _sampled(rows, _TRIED_ROWS), epoch, spell
        )
    for effect in getattr(view, "text_changes", ()):
        yield Effect(*effect)
    if view.own_record is not None:
        record = record_of(view)
        numbers = record.traced(indices)
        for step in record.steps:
            if name := step.transform.name:
                yield _map_effect(name, step, numbers[step.depth], Uses(epoch), spell)


def _map_effect(
    name: str, step: Step, indices: np.ndarray, uses: Uses, spell: Spell
) -> Effect:
    touched, example = 0, (None, None)
    for part in blocks(0, len(indices), _STEP):
        with seeded(0):
            before = step.before.fetch_uses(indices[part], uses)
            after = step.apply(before, indices[part], uses)
        for old, new in zip(before, after, strict=True):
            if digest([old]) != digest([new]):
                touched += 1
                example = (old, new) if touched == 1 else example
    old, new = (_spelt(sample, spell) for sample in example)
    return Effect(name, touched / len(indices), old, new)


def _spelt(sample: Sample, spell: Spell) -> dict[str, str]:
    """Return the text of each field of a sample that holds token ids."""
    fields = sample if isinstance(sample, dict) else {"source": sample}
    arrays = {
        field: value.numpy()
        for field, value in fields.items()
        if hasattr(value, "numpy")
    }
    return {
        field: spell(field, ids.tolist())
        for field, ids in arrays.items()
        if ids.ndim == 1 and ids.dtype.kind in "iu" and field != "label"
    }
