"""Readers for the kinds of value that several keys take.

A reader checks a YAML value and returns it as Python values. Its errors give the line.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.recipe.nodes.yaml_reader import Value

Reader = Callable[[Value], Any]
#: A source language and a target language.
Pair = tuple[str, str]
#: A number, or a number for each epoch or update at which it changes.
Schedule = float | dict[int, float]


class Function(NamedTuple):
    """``module:function``, to be looked for in ``folder`` first."""

    name: str
    folder: Path


def read_mapping(
    value: Value, readers: Mapping[str, Reader], *required: str
) -> dict[str, Any]:
    """Read a mapping that may have the keys of ``readers``, and no others."""
    entries = {} if value.is_empty else value.entries(readers)
    for name in required:
        if name not in entries:
            raise value.error(f"`{value.key}` needs `{name}`")
    return {name: readers[name](entry) for name, entry in entries.items()}


def one_or_more(value: Value) -> list[Value]:
    if not value.items():
        raise value.error(f"`{value.key}` is an empty list")
    return value.items()


def one_of(*choices: str) -> Callable[[Value], str]:
    return lambda value: value.choice(choices)


def read_texts(value: Value) -> list[str]:
    return [item.text() for item in one_or_more(value)]


def read_paths(value: Value) -> list[Path]:
    return [item.path() for item in one_or_more(value)]


def read_count(value: Value) -> int:
    return value.integer(0)


def read_signed(value: Value) -> float:
    return value.number(-math.inf)


def read_positive(value: Value) -> float:
    if value.number() == 0:
        raise value.error(f"`{value.key}` must be more than 0")
    return value.number()


def read_probability(value: Value) -> float:
    if not 0 <= read_signed(value) <= 1:
        raise value.error(
            f"`{value.key}` is a probability, from 0 to 1, but it is {value.text()}"
        )
    return value.number()


def read_function(value: Value) -> Function:
    name = value.text('"module:function"').strip()
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise value.error(f'`{value.key}` must be "module:function", not {name!r}')
    return Function(name, value.file.parent)


def read_pair(value: Value) -> Pair:
    parts = read_texts(value) if value.is_list else value.text().split("-")
    if len(parts) != 2 or not all(part.strip() for part in parts):
        subject = "`pair`" if value.key == "pair" else f"each of `{value.key}`"
        raise value.error(
            f"{subject} must be two languages, as in fr-en or [pt-BR, en]"
        )
    return parts[0].strip(), parts[1].strip()


def read_schedule(value: Value) -> Schedule:
    if not value.is_mapping:
        return value.number()
    numbers = [entry.number() for entry in value.entries().values()]
    starts = [start.integer(0) for start in value.keys()]  # noqa: SIM118
    steps = dict(zip(starts, numbers, strict=False))
    if len(steps) < len(numbers):
        raise value.error("a schedule names each epoch or update once")
    return steps
