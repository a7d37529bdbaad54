"""How far each corpus of a mix has been read, saved under the corpus's name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import torch

from fairseq_ext.datasets.mixing.mix import Mix
from fairseq_ext.epochs.report import plural


class SavedCursor(TypedDict):
    #: The corpus's size and the key of its permutation: a cursor holds for no other.
    #: Positions of version 2 have no key.
    rows: int
    key: int | None
    cursor: int
    credit: float
    owed: torch.Tensor | list[int]


class Cursors:
    """For each member of a mix, where it stands in its permutation.

    Attributes:
        credit: The part of a row by which each member is behind its share.
        owed: Rows that were drawn but never trained on. They are drawn again first.
        notes: After ``restore``, what became of each corpus, in words for the log.
        changed: The names of the corpora that ``restore`` could not carry over.
    """

    def __init__(self, mix: Mix, positions: np.ndarray | None = None) -> None:
        self._mix = mix
        self.sizes = np.array([len(member) for member in mix.children])
        self.positions = np.zeros_like(self.sizes) if positions is None else positions
        self.credit = np.zeros(len(self.sizes))
        self.owed = [np.empty(0, np.int64)] * len(self.sizes)
        self.notes: dict[str, str] = {}
        self.changed: list[str] = []

    def state(self) -> dict[str, SavedCursor]:
        return {
            name: {
                "rows": int(self.sizes[number]),
                "key": self._mix.windows.keys[number],
                "cursor": int(self.positions[number]),
                "credit": float(self.credit[number]),
                "owed": torch.tensor(owed) if len(owed) else [],
            }
            for number, (name, owed) in enumerate(
                zip(self._mix.names, self.owed, strict=True)
            )
        }

    def restore(self, saved: Mapping[str, SavedCursor]) -> None:
        """Take over the saved cursor of each corpus that is still as it was."""
        for number, name in enumerate(self._mix.names):
            own = saved.get(name)
            if own is None:
                self._note_change(name, "is new")
                continue
            rows, owed = own["rows"], len(own["owed"])
            if rows != self.sizes[number]:
                cause = f"it has {plural(self.sizes[number], 'row')} and had {rows:,}"
            elif own["key"] not in (None, self._mix.windows.keys[number]):
                cause = "the seed has changed"
            else:
                self.positions[number] = own["cursor"]
                self.credit[number] = own["credit"]
                self.owed[number] = np.asarray(own["owed"], np.int64)
                self.notes[name] = (
                    f"keeps its place: {rows - own['cursor'] + owed:,} of "
                    f"{plural(rows, 'row')} of its pass are left"
                )
                continue
            left = plural(-own["cursor"] % max(rows, 1) + owed, "row")
            self._note_change(
                name,
                f"begins its pass again, as {cause}: the last pass had {left} left",
            )
        for name in saved:
            if name not in self.notes:
                self._note_change(name, "is gone")

    def for_next_epoch(self) -> Cursors:
        """Return a copy in which streams owe nothing, as their rows will be others."""
        after = Cursors(self._mix, self.positions)
        after.credit = self.credit
        after.owed = [
            owed[:0] if member.traits.rows_vary else owed
            for member, owed in zip(self._mix.children, self.owed, strict=True)
        ]
        return after

    def _note_change(self, name: str, note: str) -> None:
        self.notes[name] = note
        self.changed.append(name)
