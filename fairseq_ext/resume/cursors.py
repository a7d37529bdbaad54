"""How far each corpus of a mix has been read, saved under the corpus's name."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from fairseq_ext.core.permutation import positions_in
from fairseq_ext.core.plain_text import plural
from fairseq_ext.mix.record import Mix
from fairseq_ext.resume.changes import Carryover
from fairseq_ext.resume.saved import SavedCursor


class Cursors:
    """For each member of a mix, where it stands in its permutation.

    Attributes:
        positions: The rows that each member has given in the whole run.
        firsts: The same, when the epoch began.
        credit: The part of a row by which each member is behind its share.
        owed: Rows that were drawn but never trained on. They are drawn again first.
    """

    def __init__(self, mix: Mix, positions: np.ndarray | None = None) -> None:
        self._mix = mix
        self.sizes = np.array([len(member) for member in mix.children])
        self.positions = np.zeros_like(self.sizes) if positions is None else positions
        self.firsts = self.positions.copy()
        self.credit = np.zeros(len(self.sizes))
        self.owed = [np.empty(0, np.int64)] * len(self.sizes)
        self._overdue: dict[int, int] = {}

    def state(self) -> dict[str, SavedCursor]:
        passes, cursors = np.divmod(self.positions, self._mix.windows.sizes)
        return {
            name: {
                "rows": int(self.sizes[number]),
                "key": self._mix.windows.keys[number],
                "cursor": int(cursors[number]),
                "passes": int(passes[number]),
                "drawn": int(self.positions[number] - self.firsts[number]),
                "credit": float(self.credit[number]),
                "owed": torch.tensor(owed) if len(owed) else [],
            }
            for number, (name, owed) in enumerate(
                zip(self._mix.names, self.owed, strict=True)
            )
        }

    def restore(self, saved: Mapping[str, SavedCursor]) -> Carryover:
        """Take over the saved cursor of each corpus that is still as it was."""
        found = Carryover()
        for number, name in enumerate(self._mix.names):
            own = saved.get(name)
            if own is None:
                found.lost[name] = "is new"
                continue
            rows, owed = own["rows"], len(own["owed"])
            if rows != self.sizes[number]:
                cause = f"it has {plural(self.sizes[number], 'row')} and had {rows:,}"
            elif own["key"] not in (None, self._mix.windows.keys[number]):
                cause = "the seed has changed"
            else:
                self.positions[number] = own["passes"] * rows + own["cursor"]
                self.firsts[number] = self.positions[number] - own["drawn"]
                self.credit[number] = own["credit"]
                self.owed[number] = np.asarray(own["owed"], np.int64)
                found.kept[name] = (
                    f"{rows - own['cursor'] + owed:,} of {plural(rows, 'row')} of its "
                    "pass are left"
                )
                continue
            start = (own["passes"] + bool(own["cursor"])) * self.sizes[number]
            self.positions[number] = self.firsts[number] = start
            left = plural(-own["cursor"] % max(rows, 1) + owed, "row")
            found.lost[name] = (
                f"begins its pass again, as {cause}: the last pass had {left} left"
            )
        today = set(self._mix.names)
        found.lost |= {name: "is gone" for name in saved if name not in today}
        return found

    def overdue(self, member: int) -> int:
        """Return how many owed rows must be drawn before none is two uses behind.

        A round may hold several passes, in any order, so one that was cut short leaves
        the uses uneven. ``owed`` lists the rows that are furthest behind first.
        """
        if len(self.owed[member]) and member not in self._overdue:
            self._overdue[member] = self._count_overdue(member)
        return self._overdue.get(member, 0)

    def _count_overdue(self, member: int) -> int:
        rows, missing = np.unique(self.owed[member], return_counts=True)
        size = int(self.sizes[member])
        cursor = int(self.positions[member]) % size
        # If nothing were owed, the rows before the cursor would be one use ahead.
        is_ahead = positions_in(rows, size, self._mix.windows.keys[member]) < cursor
        uses = is_ahead - missing
        if is_ahead.sum() < cursor:
            most = 1
        elif len(rows) < size:
            most = 0
        else:
            most = uses.max()
        return int((most - 1 - uses).clip(0).sum())

    def next_rows(self, member: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that a member gives next, and their places in its order."""
        owed, start = self.owed[member], int(self.positions[member])
        fresh = np.arange(start, start + max(count - len(owed), 0))
        one_pass = self._mix.windows.drawn(member, fresh[: self.sizes[member]])
        rows = np.concatenate([owed[:count], np.resize(one_pass, len(fresh))])
        return rows, np.concatenate([self._owed_places(member)[:count], fresh])

    def _owed_places(self, member: int) -> np.ndarray:
        """Take the uses that a row is owed to be the last at which it was drawn."""
        owed, size = self.owed[member], int(self.sizes[member])
        if not len(owed):
            return owed
        order, last = owed.argsort(kind="stable"), self.positions[member] - 1
        rows, later = owed[order], np.empty_like(owed)
        later[order] = rows.searchsorted(rows, "right") - 1 - np.arange(len(rows))
        places = positions_in(owed, size, self._mix.windows.keys[member])
        return np.asarray(last - (last - places) % size - later * size)

    def for_next_epoch(self) -> Cursors:
        """Return a copy in which streams owe nothing, as their rows will be others."""
        after = Cursors(self._mix, self.positions)
        after.credit = self.credit
        after.owed = [
            owed[:0] if member.traits.rows_vary else owed
            for member, owed in zip(self._mix.children, self.owed, strict=True)
        ]
        return after
