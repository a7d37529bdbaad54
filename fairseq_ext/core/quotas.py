"""How many rows of each corpus an epoch gets, however mixes nest.

A quota is handed down the tree until it reaches the corpora. Nothing samples from an
inner mix, so each corpus is asked for one number and can serve it exactly.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from fairseq_ext.core.rules import Ratios, Schedule, Weights

#: ``meter(corpus, rows, tolerance)`` gives the tokens in the next ``rows`` rows of a
#: corpus. It may estimate them if the standard error is within ``tolerance`` tokens.
#: The same arguments must always give the same result.
Meter = Callable[[int, int, float], float]

# Token shares are promised to within half a percentage point. This is a tenth of that.
_SHARE_TOLERANCE = 0.0005
# How often token quotas are corrected by the lengths of the rows that they would draw.
_REFINEMENTS = 5
# Each pass over each corpus of a repeated mix is listed, and takes memory.
_MAX_RUNS = 10_000_000


def apportion(
    total: int, weights: Sequence[Fraction | float], caps: Sequence[int] | None = None
) -> list[int]:
    """Split ``total`` in proportion to ``weights``, by largest remainder.

    A member that reaches its cap passes the excess to the others. The result sums to
    less than ``total`` only if every member with a weight is at its cap.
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
    """``max_passes`` allows too few rows to fill an epoch."""


@dataclass(frozen=True)
class Leaf:
    """A corpus: its number among the tree's leaves, and its size."""

    number: int
    rows: int
    is_plain = True

    @property
    def leaves(self) -> list[int]:
        return [self.number]


class Branch:
    """A mix: a rule, and the corpora or inner mixes that the rule applies to."""

    def __init__(
        self, rule: Ratios | Weights, children: Sequence[Branch | Leaf]
    ) -> None:
        self.rule, self.children = rule, children
        branches = [child for child in children if isinstance(child, Branch)]
        stages = {1}.union(*(branch.stages for branch in branches))
        updates = {0}.union(*(branch.updates for branch in branches))
        #: With ratios, the rows that each child gives to an epoch of the usual size.
        self.ratio_quotas: list[int] = []
        if isinstance(rule, Ratios):
            pairs = zip(rule.ratios, children, strict=True)
            self.ratio_quotas = [math.floor(r * child.rows) for r, child in pairs]
            rows = sum(self.ratio_quotas)
        else:
            rows = rule.epoch_size or sum(child.rows for child in children)
            (updates if rule.by_updates else stages).update(rule.steps)
        #: The size of its epoch, unless a mix above it asks for another.
        self.rows: int = rows
        #: 1, and the epochs at which a weight changes.
        self.stages: list[int] = sorted(stages)
        #: 0, and the updates after which a weight changes.
        self.updates: list[int] = sorted(updates)
        #: The numbers of the corpora below it.
        self.leaves: list[int] = [n for child in children for n in child.leaves]
        #: Whether it makes only whole passes, so that every epoch is the same.
        self.is_plain: bool = (
            isinstance(rule, Ratios)
            and all(ratio.denominator == 1 for ratio in rule.ratios)
            and all(child.is_plain for child in children)
        )
        #: Whether this mix, or one inside it, has weights.
        self.has_weights: bool = isinstance(rule, Weights) or any(
            branch.has_weights for branch in branches
        )
        #: Whether this mix, or one inside it, weighs its members by tokens.
        self.by_tokens: bool = (isinstance(rule, Weights) and rule.by_tokens) or any(
            branch.by_tokens for branch in branches
        )

    def adapting(self, path: str = "") -> Iterator[tuple[str, Branch]]:
        """Yield the mixes that have ``adapt``, each with the prefix of its names."""
        if isinstance(self.rule, Weights) and self.rule.adapt:
            yield path, self
        for name, child in zip(self.rule.names, self.children, strict=True):
            if isinstance(child, Branch):
                yield from child.adapting(f"{path}{name}/".lstrip("/"))

    def runs(self, rows: int, when: When, meter: Meter) -> list[tuple[int, int]]:
        """Return (corpus, rows) for an epoch of ``rows`` rows, in index order."""
        return _Solver(when, meter).runs(self, rows)

    def sizes(self, when: When, meter: Meter) -> Sequence[float]:
        """Return the size of each member, in the unit that its weight counts."""
        return _Solver(when, meter).sizes(self)

    @staticmethod
    def weights(
        rule: Weights, sizes: Sequence[float], when: When
    ) -> Sequence[Fraction | float]:
        """Return the weights that ``rule`` gives at ``when``, before ``adapt``."""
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
            moment = f"in epoch {when.epoch}"
            if rule.by_updates:
                moment = f"at update {when.update}"
            raise ValueError(
                f"the weights of {', '.join(map(repr, rule.names))} are all 0 "
                f"{moment}. Give at least one corpus a weight above 0"
            )
        return asked


class _Solver:
    """Works out the quotas of a whole tree for one moment of a run.

    A mix by tokens tries several quotas on each member, and a member that is such a
    mix does the same in turn. Results are therefore remembered by mix and number of
    rows: without that, the work would double or triple with each level of nesting.
    """

    def __init__(self, when: When, meter: Meter) -> None:
        self._when, self._meter = when, meter
        self._sizes: dict[Branch, Sequence[float]] = {}
        self._runs: dict[tuple[Branch, int], list[tuple[int, int]]] = {}

    def runs(self, node: Branch | Leaf, rows: int) -> list[tuple[int, int]]:
        if isinstance(node, Leaf):
            return [(node.number, rows)]
        if node.is_plain and rows > node.rows > 0 and rows % node.rows == 0:
            # Whole passes over a concatenation repeat it whole, as in stock fairseq.
            one_pass, passes = self.runs(node, node.rows), rows // node.rows
            if len(one_pass) * passes > _MAX_RUNS:
                raise ValueError(
                    f"an epoch would make {passes:,} passes over the mix that has "
                    f"{node.rule.names[0]!r}, which is {rows:,} rows and more than the "
                    "limit. Lower that mix's ratio, or give weights and an epoch_size"
                )
            return one_pass * passes
        if (node, rows) not in self._runs:
            quotas = zip(node.children, self._split(node, rows), strict=True)
            self._runs[node, rows] = [
                run
                for child, quota in quotas
                if quota
                for run in self.runs(child, quota)
            ]
        return self._runs[node, rows]

    def sizes(self, mix: Branch) -> Sequence[float]:
        if isinstance(mix.rule, Ratios) or not mix.rule.by_tokens:
            return [child.rows for child in mix.children]
        if mix not in self._sizes:
            self._sizes[mix] = [self._tokens(c, c.rows, math.inf) for c in mix.children]
        return self._sizes[mix]

    def _tokens(self, node: Branch | Leaf, rows: int, tolerance: float) -> float:
        """Return the tokens in the next ``rows`` rows of a corpus or a mix."""
        if not rows:
            return 0.0
        runs = self.runs(node, rows)
        tolerance /= math.sqrt(len(runs))  # Independent errors add up in squares.
        quotas = Counter[int]()  # A corpus's runs are one stretch of its uses.
        for corpus, quota in runs:
            quotas[corpus] += quota
        return sum(self._meter(n, quota, tolerance) for n, quota in quotas.items())

    def _split(self, mix: Branch, rows: int) -> list[int]:
        """Return how many of ``rows`` rows each member gives."""
        rule, when = mix.rule, self._when
        if isinstance(rule, Ratios):
            usual = mix.ratio_quotas
            return usual if rows == mix.rows else apportion(rows, usual)
        sizes = self.sizes(mix)
        weights = when.adapted.get(mix) or mix.weights(rule, sizes, when)
        if rule.by_tokens:
            return self._split_by_tokens(mix, rule, rows, weights)
        return self._split_by_rows(mix, rule, rows, weights)

    def _split_by_tokens(
        self, mix: Branch, rule: Weights, rows: int, weights: Sequence[Fraction | float]
    ) -> list[int]:
        """Start from mean lengths, then correct them by the rows really drawn."""
        means = [
            size / child.rows if size else 1.0
            for size, child in zip(self.sizes(mix), mix.children, strict=True)
        ]
        errors: dict[tuple[int, ...], float] = {}
        for _ in range(_REFINEMENTS):
            by_rows = [w / mean for w, mean in zip(weights, means, strict=True)]
            quotas = self._split_by_rows(mix, rule, rows, by_rows)
            if tuple(quotas) in errors:
                break
            planned = [k * mean for k, mean in zip(quotas, means, strict=True)]
            tolerance = _SHARE_TOLERANCE * sum(planned)
            error = 0.0
            for i, quota in enumerate(quotas):
                tokens = self._tokens(mix.children[i], quota, tolerance)
                error = max(error, abs(tokens - planned[i]))
                if tokens:
                    means[i] = tokens / quota
            errors[tuple(quotas)] = error
        return list(min(errors, key=errors.__getitem__))

    def _split_by_rows(
        self, mix: Branch, rule: Weights, rows: int, weights: Sequence[Fraction | float]
    ) -> list[int]:
        caps = None
        if rule.max_passes is not None:
            caps = [math.floor(rule.max_passes * child.rows) for child in mix.children]
        quotas = apportion(rows, weights, caps)
        if sum(quotas) < rows:
            epoch = f"epoch {self._when.epoch}"
            if self._when.update:
                epoch = f"an epoch after update {self._when.update}"
            offers = ", ".join(
                f"{name!r} {quota:,}"
                for name, quota in zip(rule.names, quotas, strict=True)
            )
            raise CappedError(
                f"max_passes {float(rule.max_passes or 0):g} allows only "
                f"{sum(quotas):,} rows ({offers}), but {epoch} needs {rows:,}. "
                "Raise max_passes, or lower epoch_size"
            )
        return quotas
