"""Corpora mixed by passes per epoch."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.rules import Ratios, Weights, by_name, count, exact, flag
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.datasets.budget import with_budget
from fairseq_ext.datasets.collating import Collating
from fairseq_ext.mix.record import Mix
from fairseq_ext.samples.padding import Collator

Members = Iterable[Any] | Mapping[str, Any]


def named_members(datasets: Members) -> dict[str, Any]:
    """Return the members by name. A list's members are named "0", "1" and so on."""
    named: dict[str, Any] = {}
    pairs = datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
    for key, dataset in pairs:
        if str(key) in named:
            raise ValueError(f"two corpora are both called {str(key)!r}")
        named[str(key)] = dataset
    if not named:
        raise ValueError("a mix needs at least one dataset")
    return named


def mix_of(
    named: dict[str, Any],
    rule: Ratios | Weights,
    seed: int,
    collate: Collator | None,
    one_corpus: bool,
    max_tokens: Mapping[str, int] | None,
) -> Corpus:
    budgets = _budgets(max_tokens, list(named), one_corpus)
    views = [
        with_budget(as_corpus(dataset, seed=key_of(seed, name)), budgets.get(name))
        for name, dataset in named.items()
    ]
    for name, view in zip(named, views, strict=True):
        if view.traits.unsized:
            raise TypeError(
                f"the size of corpus {name!r} is unknown, so it cannot join a mix. "
                "Give it an epoch_size"
            )
    mix = Corpus(Mix.of(views, rule, seed, flag(one_corpus, "one_corpus_batches")))
    mix.shuffle = any(view.shuffle for view in views)
    return mix.mapped(Collating(collate)) if collate else mix


def _budgets(
    max_tokens: Mapping[str, int] | None, names: list[str], one_corpus: bool
) -> dict[str, int]:
    if not isinstance(max_tokens, Mapping | None):
        raise TypeError(
            f"max_tokens names its corpora, as in {{{names[0]!r}: 4096}}, but it is "
            f"{max_tokens!r}"
        )
    budgets = {str(name): given for name, given in (max_tokens or {}).items()}
    for name, given in budgets.items():
        if name not in names:
            raise ValueError(f"max_tokens names {name!r}, but the corpora are {names}")
        budgets[name] = count(given, f"max_tokens of {name!r}")
    if budgets and not one_corpus:
        raise ValueError(
            "max_tokens gives a corpus's batches their own budget, so it needs "
            "one_corpus_batches=True"
        )
    return budgets


class ConcatDataset(Composed):
    """fairseq's ``ConcatDataset``, for any ratio and any kind of member.

    A member of n rows gives floor(ratio x n) rows to each epoch. Whole passes have
    the same index order as in fairseq. A partial pass goes on in each epoch where the
    last one stopped, so that the rows' numbers of uses never differ by more than one.

    Args:
        datasets: The members, as a list or by name.
        sample_ratios: One ratio for all, or one for each, as a list or by name.
        seed: Seeds the order in which partial passes take the rows.
        collate_fn: Collates all rows; needed if the members' own collaters differ.
        one_corpus_batches: Takes each batch from one corpus, with its own collater.
        max_tokens: With that, some members' own budgets for a batch, by name.

    Example:
        >>> mix = ConcatDataset({"a": [1, 2], "b": [3, 4, 5, 6]}, {"a": 2, "b": 0.5})
        >>> len(mix), mix.cumulative_sizes
        (6, [4, 6])
    """

    def __init__(
        self,
        datasets: Members,
        sample_ratios: Any = 1,
        *,
        seed: int = 1,
        collate_fn: Collator | None = None,
        one_corpus_batches: bool = False,
        max_tokens: Mapping[str, int] | None = None,
    ) -> None:
        self._named = named = named_members(datasets)
        rule = Ratios.of(list(named), sample_ratios)
        super().__init__(
            mix_of(named, rule, seed, collate_fn, one_corpus_batches, max_tokens)
        )
        if not hasattr(sample_ratios, "__iter__"):
            sample_ratios = [sample_ratios] * len(named)
        self.datasets = list(named.values())
        self.sample_ratios = by_name(sample_ratios, rule.names, "ratio")
        self.real_sizes = [len(dataset) for dataset in self.datasets]
        self.cumulative_sizes = self.cumsum(self.datasets, self.sample_ratios)

    @staticmethod
    def cumsum(sequence: Sequence[Any], sample_ratios: Sequence[Any]) -> list[int]:
        """Return the index at which each member's rows end."""
        pairs = zip(sequence, sample_ratios, strict=True)
        quotas = (math.floor(exact(r, "a ratio") * len(d)) for d, r in pairs)
        return list(itertools.accumulate(quotas))

    def attr(self, attr: str, index: int) -> Any:
        """Return an attribute of the member that serves ``index``, or None."""
        [corpus] = self.corpus_of(self._checked([index]), self.epoch)
        path = f"{self.corpus_names[corpus]}/"
        found = (d for name, d in self._named.items() if path.startswith(f"{name}/"))
        return getattr(next(found), attr, None)
