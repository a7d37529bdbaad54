"""What a mix was asked for, checked and held as exact fractions."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

#: From which epoch on each weight holds, in order and starting at 1.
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
    """Return a whole number of ``least`` or more, or say what is wrong with it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{what} must be {least} or more, not {value}")
    return int(value)


def flag(value: Any, what: str) -> bool:
    """Return a switch. Text is refused, as "no" or "<BOS>" would pass for true."""
    if isinstance(value, str):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def schedule(weight: Any, what: str) -> Schedule:
    """Read a weight: a number, or ``{first epoch: number}``."""
    if not isinstance(weight, Mapping):
        return ((1, exact(weight, what)),)
    steps = sorted(
        (count(epoch, f"an epoch in {what}"), exact(value, what))
        for epoch, value in weight.items()
    )
    if not steps or steps[0][0] != 1:
        raise ValueError(f"{what} must give a value for epoch 1, as in {{1: 3, 5: 0}}")
    return tuple(steps)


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
    """Passes per epoch over each member."""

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
class Weights:
    """Shares of an epoch. Without schedules they follow size ** (1 / temperature)."""

    names: tuple[str, ...]
    schedules: tuple[Schedule, ...] | None
    by_tokens: bool
    temperature: Fraction
    max_passes: Fraction | None
    epoch_size: int | None

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        weights: Any,
        weight_by: str = "rows",
        temperature: Any = None,
        max_passes: Any = None,
        epoch_size: Any = None,
    ) -> Weights:
        if weight_by not in ("rows", "tokens"):
            raise ValueError(f"weight_by must be 'rows' or 'tokens', not {weight_by!r}")
        schedules = None
        if weights is not None:
            if temperature is not None:
                raise ValueError(
                    "temperature makes the weights from the corpora's sizes, so it "
                    "cannot go with weights. Remove one of the two"
                )
            pairs = zip(names, by_name(weights, names, "weight"), strict=True)
            schedules = tuple(
                schedule(weight, f"the weight of corpus {n!r}") for n, weight in pairs
            )
        if temperature is None:
            temperature = 1
        if max_passes is not None:
            max_passes = exact(max_passes, "max_passes", positive=True)
        return cls(
            tuple(names),
            schedules,
            weight_by == "tokens",
            exact(temperature, "temperature", positive=True),
            max_passes,
            None if epoch_size is None else count(epoch_size, "epoch_size"),
        )
