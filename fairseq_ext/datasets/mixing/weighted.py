"""Corpora mixed by their shares of an epoch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fairseq_ext.core.rules import Weights
from fairseq_ext.datasets.combine.collating import Collated
from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.foreign.adapter import named_views
from fairseq_ext.datasets.mixing.mix import Mix
from fairseq_ext.datasets.view import Collator


class MixedDataset(Facade):
    """A weighted mix with exact quotas, which hold after fairseq's length limit.

    Args:
        datasets: The members, as a list or by name. They may be mixes.
        weights: Shares, as a list or by name. Each is a number, or a schedule such
            as ``{1: 3, 5: 0}``. By default they follow the members' sizes.
        weight_by: ``"rows"``, or ``"tokens"`` as a batch's ``ntokens`` counts them.
        temperature: Makes weights proportional to size ** (1 / temperature).
        max_passes: Caps each member's passes per epoch; the others fill the rest.
        epoch_size: Rows in an epoch; by default the sum of the members' sizes.
        seed: Chooses the order in which each corpus is gone through.
        collate_fn: Collates all rows; needed if the members' own collaters differ.

    Example:
        >>> mix = MixedDataset([["a"] * 90, ["b"] * 10], [1, 1], epoch_size=6)
        >>> list(mix)
        ['a', 'a', 'a', 'b', 'b', 'b']
    """

    def __init__(
        self,
        datasets: Iterable[Any] | Mapping[str, Any],
        weights: Any = None,
        *,
        weight_by: str = "rows",
        temperature: float | None = None,
        max_passes: float | None = None,
        epoch_size: int | None = None,
        seed: int = 1,
        collate_fn: Collator | None = None,
    ) -> None:
        views = named_views(datasets, seed)
        rule = Weights.of(
            list(views),
            weights,
            weight_by=weight_by,
            temperature=temperature,
            max_passes=max_passes,
            epoch_size=epoch_size,
        )
        mix = Mix(list(views.values()), rule, seed)
        super().__init__(mix if collate_fn is None else Collated(mix, collate_fn))
        self.shuffle = any(view.shuffle for view in views.values())
