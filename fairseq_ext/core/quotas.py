"""How many rows of each corpus an epoch gets, however mixes nest.

A quota is handed down the tree until it reaches the corpora. Nothing samples from an
inner mix, so each corpus is asked for one number and can serve it exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from fairseq_ext.core.rules import Ratios, Schedule, Weights

#: ``meter(corpus, rows, tolerance)`` gives the tokens in the next ``rows`` rows of a
#: corpus. It may estimate them if the standard error is within ``tolerance`` tokens.
Meter = Callable[[int, int, float], float]

# A tenth of the half percentage point that token shares are held to.
_SHARE_TOLERANCE = 0.0005
_REFINEMENTS = 5


def apportion(
    total: int, weights: Sequence[Fraction | float], caps: Sequence[int] | None = None
) -> list[int]:
    """Split ``total`` by largest remainder. What a cap refuses goes to the others.

    The result falls short of ``total`` only if the caps leave no other way.
    """
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = math.lcm(*(denominator for _, denominator in ratios))
    units = {i: top * (scale // low) for i, (top, low) in enumerate(ratios) if top}
    quotas = [0] * len(weights)
    whole = sum(units.values())
    if caps is not None:
        for i in sorted(units, key=lambda i: Fraction(caps[i], units[i])):
            if total * units[i] <= caps[i] * whole:
                break
            quotas[i] = caps[i]
            total -= caps[i]
            whole -= units.pop(i)
    remainders = {}
    for i, unit in units.items():
        quotas[i], remainders[i] = divmod(total * unit, whole)
    spare = total - sum(quotas[i] for i in units)
    for i in sorted(units, key=lambda i: -remainders[i])[:spare]:
        quotas[i] += 1
    return quotas


@dataclass(frozen=True)
class When:
    """The moment of a run for which quotas are wanted."""

    epoch: int
    update: int = 0
    #: The weights that ``adapt`` has reached, for the mixes that have it.
    adapted: Mapping[Branch, Sequence[float]] = field(default_factory=dict)

    def value_of(self, steps: Schedule, by_updates: bool) -> Fraction:
        now = self.update if by_updates else self.epoch
        return next(value for first, value in reversed(steps) if first <= now)


class CappedError(ValueError):
    """``max_passes`` leaves too few rows."""


@dataclass(frozen=True)
class Leaf:
    """A corpus: its place among the tree's leaves, and its size."""

    number: int
    rows: int
    is_plain = True

    @property
    def leaves(self) -> list[int]:
        return [self.number]

    def runs(self, rows: int, when: When, meter: Meter) -> Iterator[tuple[int, int]]:
        yield self.number, rows


class Branch:
    """A mix. ``rows`` is the size of its epoch when nothing above it asks otherwise."""

    def __init__(
        self, rule: Ratios | Weights, children: Sequence[Branch | Leaf]
    ) -> None:
        self.rule, self.children = rule, children
        branches = [child for child in children if isinstance(child, Branch)]
        stages = {1}.union(*(branch.stages for branch in branches))
        updates = {0}.union(*(branch.updates for branch in branches))
        if isinstance(rule, Ratios):
            pairs = zip(rule.ratios, children, strict=True)
            self._own = [math.floor(ratio * child.rows) for ratio, child in pairs]
            self.rows: int = sum(self._own)
        else:
            self.rows = rule.epoch_size or sum(child.rows for child in children)
            (updates if rule.by_updates else stages).update(rule.steps)
        #: The epochs at which a weight changes, and 1.
        self.stages: list[int] = sorted(stages)
        #: The updates after which a weight changes, and 0.
        self.updates: list[int] = sorted(updates)
        #: The numbers of the corpora below it.
        self.leaves: list[int] = [n for child in children for n in child.leaves]
        #: Whether it makes only whole passes, so that every epoch is the same.
        self.is_plain: bool = (
            isinstance(rule, Ratios)
            and all(ratio.denominator == 1 for ratio in rule.ratios)
            and all(child.is_plain for child in children)
        )
        self.has_weights: bool = isinstance(rule, Weights) or any(
            branch.has_weights for branch in branches
        )
        self.by_tokens: bool = getattr(rule, "by_tokens", False) or any(
            branch.by_tokens for branch in branches
        )

    def adapting(self, path: str = "") -> Iterator[tuple[str, Branch]]:
        """Yield the mixes that have ``adapt``, each with the prefix of its names."""
        if getattr(self.rule, "adapt", None):
            yield path, self
        for name, child in zip(self.rule.names, self.children, strict=True):
            if isinstance(child, Branch):
                yield from child.adapting(f"{path}{name}/".lstrip("/"))

    def runs(self, rows: int, when: When, meter: Meter) -> Iterator[tuple[int, int]]:
        """Yield (corpus, rows) for an epoch of ``rows`` rows, in index order."""
        if self.is_plain and rows > self.rows > 0 and rows % self.rows == 0:
            # Whole passes over a concatenation repeat it whole, as in stock fairseq.
            yield from list(self.runs(self.rows, when, meter)) * (rows // self.rows)
            return
        quotas = self._split(rows, when, meter)
        for child, quota in zip(self.children, quotas, strict=True):
            if quota:
                yield from child.runs(quota, when, meter)

    def sizes(self, when: When, meter: Meter) -> Sequence[float]:
        """Return the size of each member, in the unit that its weight counts."""
        if getattr(self.rule, "by_tokens", False):
            return [_tokens(c, c.rows, when, meter, math.inf) for c in self.children]
        return [child.rows for child in self.children]

    def _split(self, rows: int, when: When, meter: Meter) -> list[int]:
        rule = self.rule
        if isinstance(rule, Ratios):
            return self._own if rows == self.rows else apportion(rows, self._own)
        sizes = self.sizes(when, meter)
        weights = when.adapted.get(self) or self.weights(rule, sizes, when)
        if not rule.by_tokens:
            return self._fill(rule, rows, weights, when)
        means = [
            size / child.rows if size else 1.0
            for size, child in zip(sizes, self.children, strict=True)
        ]
        return self._split_by_tokens(rule, rows, weights, means, when, meter)

    def _split_by_tokens(
        self,
        rule: Weights,
        rows: int,
        weights: Sequence[Fraction | float],
        means: list[float],
        when: When,
        meter: Meter,
    ) -> list[int]:
        """Start from mean lengths, then correct them by the rows really drawn."""
        tried: dict[tuple[int, ...], float] = {}
        for _ in range(_REFINEMENTS):
            by_rows = [w / mean for w, mean in zip(weights, means, strict=True)]
            quotas = self._fill(rule, rows, by_rows, when)
            if tuple(quotas) in tried:
                break
            planned = [k * mean for k, mean in zip(quotas, means, strict=True)]
            tolerance = _SHARE_TOLERANCE * sum(planned)
            error = 0.0
            for i, quota in enumerate(quotas):
                tokens = _tokens(self.children[i], quota, when, meter, tolerance)
                error = max(error, abs(tokens - planned[i]))
                if tokens:
                    means[i] = tokens / quota
            tried[tuple(quotas)] = error
        return list(min(tried, key=tried.__getitem__))

    @staticmethod
    def weights(
        rule: Weights, sizes: Sequence[float], when: When
    ) -> Sequence[Fraction | float]:
        """Return the weights that the rule itself gives."""
        asked = [when.value_of(s, rule.by_updates) for s in rule.schedules or ()]
        for i, name in enumerate(rule.names):
            if not sizes[i] and (not asked or asked[i]):
                raise ValueError(
                    f"corpus {name!r} is empty, so it cannot have a share of the "
                    "mix. Check its data and filters, or remove it"
                )
        if not asked:
            temperature = when.value_of(rule.temperature, rule.by_updates)
            if temperature == 1:
                return sizes
            return [(s / max(sizes)) ** (1 / float(temperature)) for s in sizes]
        if not any(asked):
            raise ValueError(
                f"the weights of {', '.join(map(repr, rule.names))} are all 0 "
                f"{_moment(rule, when)}. Give at least one corpus a weight above 0"
            )
        return asked

    def _fill(
        self, rule: Weights, rows: int, weights: Sequence[Fraction | float], when: When
    ) -> list[int]:
        caps = None
        if rule.max_passes is not None:
            caps = [math.floor(rule.max_passes * child.rows) for child in self.children]
        quotas = apportion(rows, weights, caps)
        if sum(quotas) < rows:
            needer = f"epoch {when.epoch}"
            if when.update:
                needer = f"an epoch after update {when.update}"
            offers = ", ".join(
                f"{name!r} {quota:,}"
                for name, quota in zip(rule.names, quotas, strict=True)
            )
            raise CappedError(
                f"max_passes {float(rule.max_passes or 0):g} allows only "
                f"{sum(quotas):,} rows ({offers}), but {needer} needs {rows:,}. "
                "Raise max_passes, or lower epoch_size"
            )
        return quotas


def _moment(rule: Weights, when: When) -> str:
    return f"at update {when.update}" if rule.by_updates else f"in epoch {when.epoch}"


def _tokens(
    node: Branch | Leaf, rows: int, when: When, meter: Meter, tolerance: float
) -> float:
    if not rows:
        return 0.0
    runs = list(node.runs(rows, when, meter))
    tolerance /= math.sqrt(len(runs))
    return sum(meter(corpus, quota, tolerance) for corpus, quota in runs)
