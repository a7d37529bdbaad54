"""The maps that a node's ``map`` may list. ``recipe/building/maps.py`` applies them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any, ClassVar

from fairseq_ext.core.errors import errors_from
from fairseq_ext.recipe.nodes.keys import key
from fairseq_ext.recipe.nodes.steps import ListedStep, read_steps
from fairseq_ext.recipe.nodes.values import (
    Function,
    one_of,
    one_or_more,
    read_count,
    read_function,
    read_paths,
    read_positive,
    read_probability,
    read_signed,
    read_texts,
)
from fairseq_ext.recipe.nodes.yaml_reader import Value
from fairseq_ext.transforms.audio import checked_factors, checked_snr
from fairseq_ext.transforms.join import MAX_JOINED_ROWS


class MapStep(ListedStep):
    """One map of a node."""

    #: Whether it draws random numbers. Two corpora never share the result of one.
    is_random: ClassVar[bool] = False

    @property
    def tags(self) -> list[str]:
        """The symbols that it puts into rows, which the dictionary must have."""
        return []


class FieldStep(MapStep):
    """A map of one field at a time. Each map has its own default for ``field``."""

    field: Sequence[str] = key(read_texts, ())


class TagStep(FieldStep):
    token: list[str] = key(read_texts, MISSING)

    @property
    def tags(self) -> list[str]:
        return self.token


class PrependStep(TagStep):
    name = "prepend"


class AppendStep(TagStep):
    name = "append"
    after_eos: bool = key(Value.flag, False)


class TruncateStep(FieldStep):
    name = "truncate"
    max_length: int = key(Value.integer, MISSING)
    keep: str = key(one_of("start", "end"), "start")


class WordDropoutStep(FieldStep):
    name = "word_dropout"
    is_random = True
    p: float = key(read_probability, MISSING)


class WordMaskStep(FieldStep):
    name = "word_mask"
    is_random = True
    p: float = key(read_probability, MISSING)
    token: str | None = key(Value.text)

    @property
    def tags(self) -> list[str]:
        return [] if self.token is None else [self.token]


class WordShuffleStep(FieldStep):
    name = "word_shuffle"
    is_random = True
    max_distance: int = key(Value.integer, 3)


class SpanMaskStep(FieldStep):
    name = "span_mask"
    is_random = True
    p: float = key(read_probability, MISSING)
    length: float = key(read_positive, 3.5)
    token: str = key(Value.text, "<mask>")

    @property
    def tags(self) -> list[str]:
        return [self.token]


def _read_joined_rows(value: Value) -> list[int]:
    bounds = [item.integer(2) for item in one_or_more(value)]
    if len(bounds) > 2 or not bounds[0] <= bounds[-1] <= MAX_JOINED_ROWS:
        raise value.error(f"`rows` must be [least, most], from 2 to {MAX_JOINED_ROWS}")
    return bounds


class JoinStep(MapStep):
    name = "join"
    is_random = True
    p: float = key(read_probability, MISSING)
    rows: Sequence[int] = key(_read_joined_rows, (2, 4))


class SwapStep(MapStep):
    name = "swap"


def swaps_sides(steps: Sequence[MapStep]) -> bool:
    return sum(isinstance(step, SwapStep) for step in steps) % 2 == 1


def _read_factors(value: Value) -> list[float]:
    factors = [item.number() for item in one_or_more(value)]
    with errors_from(value.where):
        checked_factors(factors)
    return factors


def _read_snr(value: Value) -> list[float]:
    bounds = list(map(read_signed, one_or_more(value)))
    with errors_from(value.where):
        checked_snr(bounds)
    return bounds


class AudioStep(MapStep):
    """A map of a clip's waveform."""

    is_random = True


class SpeedStep(AudioStep):
    name = "speed"
    factors: list[float] = key(_read_factors, MISSING)


class NoiseStep(AudioStep):
    name = "noise"
    files: list[Path] = key(read_paths, MISSING, name="from")
    p: float = key(read_probability, 1)
    snr: Sequence[float] = key(_read_snr, (5, 20))


def _read_lengths(value: Value) -> str | Function:
    if ":" in value.text():
        return read_function(value)
    return value.choice(("same", "at_most", "measure"))


class PythonStep(MapStep):
    name = "python"
    is_random = True
    function: Function = key(read_function, MISSING)
    field: list[str] | None = key(read_texts)
    output: str | None = key(Value.text)
    args: Any = key(Value.plain)
    lengths: str | Function = key(_read_lengths, "same")
    batched: bool = key(Value.flag, False)
    seed: int | None = key(read_count)


MAPS: list[type[MapStep]] = [
    PrependStep,
    AppendStep,
    TruncateStep,
    WordDropoutStep,
    WordMaskStep,
    WordShuffleStep,
    SpanMaskStep,
    JoinStep,
    SwapStep,
    SpeedStep,
    NoiseStep,
    PythonStep,
]


def read_maps(value: Value) -> list[MapStep]:
    return read_steps(value, MAPS, "map", example="swap")
