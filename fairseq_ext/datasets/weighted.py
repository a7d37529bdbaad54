"""Corpora mixed by their shares of an epoch."""

from collections.abc import Mapping
from typing import Any

from fairseq_ext.core.rules import Weights
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.datasets.concat import Members, mix_of, named_members
from fairseq_ext.samples.padding import Collator


class MixedDataset(Composed):
    """A weighted mix with exact quotas, which hold after fairseq's length limit.

    Args:
        datasets: The members, as a list or by name. They may be mixes.
        weights: Shares, as a list or by name. Each is a number, or a schedule such
            as ``{1: 3, 5: 0}``. By default they follow the members' sizes.
        weight_by: ``"rows"``, or ``"tokens"`` as a batch's ``ntokens`` counts them.
        temperature: Makes weights proportional to size ** (1 / temperature). It may be
            a schedule too.
        schedule_by: ``"epochs"``, or ``"updates"`` as in ``{0: 3, 4000: 1}``.
        adapt: Steers the weights toward a split of the task, as in
            ``{"toward": "valid", "every": 200}``.
        max_passes: Caps each member's passes per epoch; the others fill the rest.
        epoch_size: Rows in an epoch; by default the sum of the members' sizes.
        seed: Seeds the order in which each corpus's rows are taken.
        collate_fn: Collates all rows; needed if the members' own collaters differ.
        one_corpus_batches: Takes each batch from one corpus, with its own collater.
        max_tokens: With that, some members' own budgets for a batch, by name.

    Example:
        >>> mix = MixedDataset([["a"] * 90, ["b"] * 10], [1, 1], epoch_size=6)
        >>> list(mix)
        ['a', 'a', 'a', 'b', 'b', 'b']
    """

    def __init__(
        self,
        datasets: Members,
        weights: Any = None,
        *,
        weight_by: str = "rows",
        temperature: float | Mapping[int, float] | None = None,
        max_passes: float | None = None,
        epoch_size: int | None = None,
        seed: int = 1,
        collate_fn: Collator | None = None,
        schedule_by: str = "epochs",
        adapt: Mapping[str, Any] | None = None,
        one_corpus_batches: bool = False,
        max_tokens: Mapping[str, int] | None = None,
    ) -> None:
        named = named_members(datasets)
        rule = Weights.of(
            list(named),
            weights,
            weight_by,
            temperature,
            max_passes,
            epoch_size,
            schedule_by,
            adapt,
        )
        super().__init__(
            mix_of(named, rule, seed, collate_fn, one_corpus_batches, max_tokens)
        )
