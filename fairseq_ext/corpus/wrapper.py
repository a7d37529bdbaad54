"""The base class for a user's dataset that takes its rows from other datasets."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import blocks
from fairseq_ext.corpus.contract import Drop
from fairseq_ext.corpus.epoch_probe import uses_epoch
from fairseq_ext.corpus.foreign.adapter import sized_corpus
from fairseq_ext.corpus.lineage import Lineage
from fairseq_ext.corpus.routed import Parts, Routed, count_dropped
from fairseq_ext.corpus.traits import MixKind
from fairseq_ext.corpus.view import DatasetView


class Wrapper(Routed):
    """Rows chosen from ``children``, by ``__len__``, ``route`` and ``with_children``.

    Samples, lengths, corpora, prefetching and collation are derived from ``route``.
    Rows that it never reaches are counted as dropped, under the name of the class.
    Several children make a mix, of corpora called "0", "1" and so on.
    """

    def __init__(self, *children: Any) -> None:
        self.children = tuple(map(sized_corpus, children))
        if len(children) > 1:
            self.names = [str(number) for number in range(len(children))]

    @abstractmethod
    def route(self, indices: np.ndarray, epoch: int) -> tuple[Any, np.ndarray]:
        """Return each row's child (one number, or an array), and its row there."""

    @abstractmethod
    def with_children(self, children: Sequence[DatasetView]) -> DatasetView:
        """Return the same wrapper around other datasets, which may have fewer rows."""

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        child, rows = self.route(indices, epoch)
        rows = np.asarray(rows, np.int64)
        if rows.shape != indices.shape or rows.min(initial=0) < 0:
            raise ValueError(
                f"{type(self).__name__}.route must give one row, of 0 or more, per "
                f"index, but gave {rows[:9].tolist()} for {indices[:9].tolist()}"
            )
        if not np.ndim(child) or not len(rows):
            return [(int(child) if len(rows) else 0, rows)], None
        order = np.argsort(child, kind="stable")
        numbers, starts = np.unique(np.asarray(child)[order], return_index=True)
        groups = zip(numbers.tolist(), np.split(rows[order], starts[1:]), strict=True)
        return list(groups), order.argsort()

    @cached_property
    def _moves_rows(self) -> bool:  # type: ignore[override]
        return uses_epoch(self.parts, blocks(0, len(self)))

    def _left_out(self, epoch: int) -> list[np.ndarray]:
        """Mark the rows of each child that ``route`` does not reach."""
        return [~marks for marks in self.reached(np.ones(len(self), bool), epoch)]

    @cached_property
    def _drops_rows(self) -> bool:
        return any(marks.any() for marks in self._left_out(1))

    @cached_property
    def mix_kind(self) -> MixKind:  # type: ignore[override]
        kind = max(child.mix_kind for child in self.children)
        return kind if kind and not self._drops_rows else MixKind.PASSES

    @cached_property
    def passes_steps_down(self) -> bool:  # type: ignore[override]
        # One that picks rows by index would pick other rows from a filtered child.
        has_shares = self.mix_kind != MixKind.PASSES
        return has_shares or (self.traits.rows_vary and not self._drops_rows)

    @cached_property
    def _counted_drops(self) -> dict[int, list[tuple[int, Drop]]]:
        """Its own drops, for the latest epoch that was asked for."""
        return {}

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        key, reason = epoch if self.traits.rows_vary else 1, type(self).__name__
        if key not in self._counted_drops:
            each = zip(
                self.children, self.first_corpora, self._left_out(key), strict=True
            )
            self._counted_drops = {
                key: [
                    (int(first) + corpus, drop)
                    for child, first, marks in each
                    for corpus, drop in count_dropped(
                        child, np.flatnonzero(marks), reason, key
                    )
                ]
            }
        return super().corpus_drops(epoch) + self._counted_drops[key]

    def filters_applied(self) -> frozenset[object]:
        return super().filters_applied() | ({self} if self._drops_rows else set())

    def lineage(self, to_sources: bool) -> Lineage:  # type: ignore[override]
        dropped = np.flatnonzero(np.concatenate(self._left_out(1)))
        return super().lineage(to_sources, dropped)
