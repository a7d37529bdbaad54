"""What steering needs from outside the iterator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.core.errors import printable
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.resume.saved import SavedMix


class Target(NamedTuple):
    """The rows that a mix is steered toward."""

    view: DatasetView
    rows: np.ndarray

    @classmethod
    def of(cls, view: DatasetView, names: list[str], corpus: str) -> Target:
        """Return a split's rows; with ``corpus``, those of that corpus or inner mix."""
        rows = np.arange(len(view))
        if corpus:
            is_meant = np.array([f"{n}/".startswith(f"{corpus}/") for n in names])
            if not is_meant.any():
                known = printable(", ".join(names))
                raise ValueError(
                    f"it has no corpus {corpus!r}. Its corpora are {known}"
                )
            rows = rows[is_meant[view.corpus_of(rows, 1)]]
        if not len(rows):
            raise ValueError("it has no rows")
        return cls(view, rows)


def _no_trainer() -> None:
    return None


@dataclass
class SteeringContext:
    """Lasts for the whole run, while fairseq makes a new iterator for each epoch."""

    #: Loads the rows that ``adapt``'s ``toward`` names.
    target_of: Callable[[str], Target]
    #: Returns fairseq's trainer, or None outside fairseq-train.
    trainer: Callable[[], Any] = _no_trainer
    #: Returns how many updates ``--skip-updates`` has passed over. They count for the
    #: weights, so that the other rounds stay as they would have been.
    skipped_updates: Callable[[], int] = int
    #: The cursors, weights and count of updates with which an epoch begins, by its
    #: number. Only one epoch is ever listed.
    starts: dict[int, SavedMix] = field(default_factory=dict)
