"""Finding the values of one kind, such as paths, anywhere in a recipe."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TypeVar

_T = TypeVar("_T")


def values_in(part: object, kind: type[_T]) -> Iterator[_T]:
    """Yield every value of a kind that a recipe, or any part of one, holds."""
    if isinstance(part, kind):
        yield part
    elif dataclasses.is_dataclass(part):
        yield from values_in(vars(part), kind)
    elif isinstance(part, (Mapping, list, tuple)):
        for item in part.values() if isinstance(part, Mapping) else part:
            yield from values_in(item, kind)
