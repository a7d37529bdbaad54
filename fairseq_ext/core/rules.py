"""The settings of a mix, checked and held as exact fractions.

In the checks, ``what`` names the setting for the error message.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from fractions import Fraction
from typing import Any

#: (start, value) pairs in rising order. The start is an epoch or a count of updates.
Schedule = tuple[tuple[int, Fraction], ...]


def exact(value: Any, what: str, *, positive: bool = False) -> Fraction:
    """Return a number as the decimal that it prints as: 0.29 is 29/100."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise TypeError(f"{what} must be a number, not {value!r}")
    try:
        number = Fraction(str(value))
    except ValueError:
        raise ValueError(f"{what} must be a finite number, not {value}") from None
    if number < 0 or (positive and number == 0):
        wanted = "more than 0" if positive else "0 or more"
        raise ValueError(f"{what} must be {wanted}, not {value}")
    return number


def count(value: Any, what: str, *, least: int = 1) -> int:
    """Return ``value`` as an int. Raise unless it is an integer, ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{what} must be {least} or more, not {value}")
    return int(value)


def flag(value: Any, what: str) -> bool:
    """Return ``value`` as a bool. A string is refused: even "no" would be true."""
    if isinstance(value, str):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def schedule(
    given: Any, what: str, by_updates: bool = False, *, positive: bool = False
) -> Schedule:
    """Read a number, ``{first epoch: number}`` or ``{updates done: number}``."""
    unit, first = ("update", 0) if by_updates else ("epoch", 1)
    pairs = given.items() if isinstance(given, Mapping) else [(first, given)]
    steps = [
        (
            count(at, f"an {unit} in {what}", least=first),
            exact(value, what, positive=positive),
        )
        for at, value in pairs
    ]
    if not steps or min(steps)[0] != first:
        example = "{0: 3, 4000: 1}" if by_updates else "{1: 3, 5: 0}"
        raise ValueError(
            f"{what} must give a value for {unit} {first}, as in {example}"
        )
    if by_updates and steps != sorted(steps):
        raise ValueError(f"the updates in {what} must be in rising order")
    return tuple(sorted(steps))


def by_name(values: Any, names: Sequence[str], noun: str) -> list[Any]:
    """Return one value for each corpus, from a list or a mapping by name."""
    if isinstance(values, Mapping):
        values = {str(name): value for name, value in values.items()}
        for name in values:
            if name not in names:
                raise ValueError(
                    f"there is a {noun} for {name!r}, but the corpora are "
                    f"{', '.join(names)}"
                )
        missing = [name for name in names if name not in values]
        values = [values.get(name) for name in names]
    else:
        values = list(values)
        missing = list(names[len(values) :])
    if missing:
        raise ValueError(
            f"corpus {missing[0]!r} has no {noun}. Give one for each of the "
            f"{len(names)} corpora"
        )
    if len(values) > len(names):
        raise ValueError(
            f"there are {len(values)} {noun}s for {len(names)} corpora "
            f"({', '.join(names)}). Give one for each"
        )
    return list(values)


@dataclass(frozen=True)
class Ratios:
    """A mix by ratios: the passes that an epoch makes over each member."""

    names: tuple[str, ...]
    ratios: tuple[Fraction, ...]

    @classmethod
    def of(cls, names: Sequence[str], ratios: Any) -> Ratios:
        if isinstance(ratios, str) or not hasattr(ratios, "__iter__"):
            ratios = [ratios] * len(names)
        pairs = zip(names, by_name(ratios, names, "ratio"), strict=True)
        return cls(
            tuple(names),
            tuple(exact(ratio, f"the ratio of corpus {n!r}") for n, ratio in pairs),
        )


@dataclass(frozen=True)
class Adapt:
    """The settings of ``adapt``, which docs/steering.md explains."""

    toward: str
    every: int = 100
    rate: float = 0.6
    rows: int = 16
    floor: float = 0.01

    @classmethod
    def of(cls, given: Any) -> Adapt:
        known = [field.name for field in fields(cls)]
        has_known_keys = isinstance(given, Mapping) and given.keys() <= set(known)
        if not has_known_keys or not isinstance(given.get("toward"), str):
            raise ValueError(
                f"adapt must be a dict such as {{'toward': 'valid'}}, which may also "
                f"have {', '.join(known[1:])}; not {given!r}"
            )
        raw = cls(**given)
        if exact(raw.floor, "adapt's floor") >= 1:
            raise ValueError(f"adapt's floor must be below 1, not {raw.floor}")
        return cls(
            raw.toward,
            count(raw.every, "adapt's every"),
            float(exact(raw.rate, "adapt's rate")),
            count(raw.rows, "adapt's rows"),
            float(raw.floor),
        )


@dataclass(frozen=True)
class Weights:
    """A mix by weights: each member's share of an epoch.

    ``schedules`` has one schedule for each member; a constant weight is a schedule of
    one step. If it is None, the weights are size ** (1 / temperature).
    """

    names: tuple[str, ...]
    schedules: tuple[Schedule, ...] | None
    by_tokens: bool
    temperature: Schedule
    max_passes: Fraction | None
    epoch_size: int | None
    by_updates: bool
    adapt: Adapt | None

    @property
    def steps(self) -> set[int]:
        """The epochs, or the updates, at which a weight changes."""
        found = self.schedules or [self.temperature]
        return {at for steps in found for at, _ in steps[1:]}

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        weights: Any,
        weight_by: str = "rows",
        temperature: Any = None,
        max_passes: Any = None,
        epoch_size: Any = None,
        schedule_by: str = "epochs",
        adapt: Any = None,
    ) -> Weights:
        if weight_by not in ("rows", "tokens"):
            raise ValueError(f"weight_by must be 'rows' or 'tokens', not {weight_by!r}")
        if schedule_by not in ("epochs", "updates"):
            raise ValueError(
                f"schedule_by must be 'epochs' or 'updates', not {schedule_by!r}"
            )
        schedules, by_updates = None, schedule_by == "updates"
        if weights is not None:
            if temperature is not None:
                raise ValueError(
                    "temperature makes the weights from the corpora's sizes, so it "
                    "cannot go with weights. Remove one of the two"
                )
            pairs = zip(names, by_name(weights, names, "weight"), strict=True)
            schedules = tuple(
                schedule(weight, f"the weight of corpus {n!r}", by_updates)
                for n, weight in pairs
            )
        if temperature is None:
            temperature = 1
        if max_passes is not None:
            max_passes = exact(max_passes, "max_passes", positive=True)
        rule = cls(
            tuple(names),
            schedules,
            weight_by == "tokens",
            schedule(temperature, "temperature", by_updates, positive=True),
            max_passes,
            None if epoch_size is None else count(epoch_size, "epoch_size"),
            by_updates,
            None if adapt is None else Adapt.of(adapt),
        )
        if rule.adapt and rule.steps:
            raise ValueError(
                "a mix with adapt sets its own weights, so it cannot also follow a "
                "schedule. Put the schedule on a mix above or below it"
            )
        return rule
