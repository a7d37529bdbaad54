"""Corpora mixed by passes per epoch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fairseq_ext.core.rules import Ratios, by_name, exact
from fairseq_ext.datasets.combine.collating import Collated
from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.foreign.adapter import named_views
from fairseq_ext.datasets.mixing.mix import Mix
from fairseq_ext.datasets.view import Collator


class ConcatDataset(Facade):
    """fairseq's ``ConcatDataset``, for any ratio and any kind of member.

    A member of n rows gives floor(ratio x n) rows to each epoch. Whole passes keep
    stock's index order; a part of a pass takes the next rows in each epoch, so that
    no row is ever two uses ahead of another.

    Args:
        datasets: The members, as a list or by name.
        sample_ratios: One ratio for all, or one for each, as a list or by name.
        seed: Chooses the order in which parts of passes go through the rows.
        collate_fn: Collates all rows; needed if the members' own collaters differ.

    Example:
        >>> mix = ConcatDataset({"a": [1, 2], "b": [3, 4, 5, 6]}, {"a": 2, "b": 0.5})
        >>> len(mix), mix.cumulative_sizes
        (6, [4, 6])
    """

    def __init__(
        self,
        datasets: Iterable[Any] | Mapping[str, Any],
        sample_ratios: Any = 1,
        *,
        seed: int = 1,
        collate_fn: Collator | None = None,
    ) -> None:
        given = datasets if isinstance(datasets, Mapping) else list(datasets)
        views = named_views(given, seed)
        rule = Ratios.of(list(views), sample_ratios)
        mix = Mix(list(views.values()), rule, seed)
        super().__init__(mix if collate_fn is None else Collated(mix, collate_fn))
        self.shuffle = any(view.shuffle for view in views.values())
        self.datasets = list(given.values() if isinstance(given, Mapping) else given)
        if not hasattr(sample_ratios, "__iter__"):
            sample_ratios = [sample_ratios] * len(views)
        self.sample_ratios = by_name(sample_ratios, rule.names, "ratio")
        self._names = rule.names
        self.real_sizes = [len(view) for view in views.values()]
        self.cumulative_sizes = self.cumsum(self.datasets, self.sample_ratios)

    @staticmethod
    def cumsum(sequence: Sequence[Any], sample_ratios: Sequence[Any]) -> list[int]:
        """Return the index at which each member's rows end."""
        pairs = zip(sequence, sample_ratios, strict=True)
        quotas = (math.floor(exact(r, "a ratio") * len(d)) for d, r in pairs)
        return list(itertools.accumulate(quotas))

    def attr(self, attr: str, index: int) -> Any:
        """Return an attribute of the member that serves ``index``, or None."""
        corpora, bounds = self.runs(self.epoch)
        run = bounds[1:].searchsorted(self._checked([index])[0], "right")
        path = f"{self.corpus_names[corpora[run]]}/"
        members = zip(self._names, self.datasets, strict=True)
        member = next(found for name, found in members if path.startswith(f"{name}/"))
        return getattr(member, attr, None)
