"""The keys that choose a corpus's rows: ``slice`` and ``filter``."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from fairseq_ext.recipe.nodes.keys import Settings, key
from fairseq_ext.recipe.nodes.values import (
    Function,
    read_count,
    read_function,
    read_signed,
    read_texts,
)
from fairseq_ext.recipe.nodes.yaml_reader import Value

#: A length for every field, or for some fields by name.
Bound = int | dict[str, int]


class Slice(Settings):
    """The arguments of ``SubsetDataset``; or, with ``by``, a fraction of all hashes."""

    start: float | None = key(read_signed)
    stop: float | None = key(read_signed)
    shuffle: bool = key(Value.flag, False)
    seed: int = key(read_count, 1)
    #: ``content``, or the name of a table's column.
    by: str | None = key(Value.text)


def read_slice(value: Value) -> Slice:
    part = Slice.read(value)
    if part.by is None:
        return part
    if part.shuffle:
        raise value.error("`by` chooses rows at random already. Remove `shuffle`")
    start, stop = part.start or 0.0, 1.0 if part.stop is None else part.stop
    if isinstance(start, int) or isinstance(stop, int) or not 0 <= start <= stop <= 1:
        raise value.error(
            "with `by`, `start` and `stop` are fractions from 0.0 to 1.0, as in "
            "{stop: 0.1, by: content}. A number of rows would move as the corpus grows"
        )
    return part


def _read_bound(value: Value) -> Bound:
    if value.is_mapping:
        return {field: read_count(entry) for field, entry in value.entries().items()}
    return read_count(value)


def _read_unique(value: Value) -> bool | list[str]:
    if not value.is_list:
        with contextlib.suppress(ValueError):
            return value.flag()
    return read_texts(value)


def _read_ignored(value: Value) -> list[str]:
    choices = ("case", "punctuation", "digits")
    return sorted({item.choice(choices) for item in value.items()})


class Filter(Settings):
    # These test each row by itself.
    min_length: Bound | None = key(_read_bound)
    max_length: Bound | None = key(_read_bound)
    max_length_ratio: float | None = key(lambda value: value.number(1))
    python: Function | None = key(read_function)

    #: Files of rows to drop, as ``fairseq-ext rows --json`` prints them.
    exclude: Sequence[Path] = key(lambda value: [v.path() for v in value.items()], ())

    # These compare rows with other rows.
    #: Whether to drop repeated rows, or the fields in which they must be equal.
    unique: bool | list[str] = key(_read_unique, False)
    #: Splits, as they were typed. ``Node.held_out`` has the ones that they stand for.
    not_in: Sequence[str] = key(read_texts, ())
    ignore: Sequence[str] = key(_read_ignored, ())

    @property
    def compares_rows(self) -> bool:
        return bool(self.unique or self.not_in)


def read_filter(value: Value) -> Filter:
    tests = Filter.read(value)
    if tests.ignore and not (tests.has("unique") or tests.not_in):
        raise ValueError(
            f"{tests.lines['ignore']}: `ignore` says what `unique` and `not_in` "
            "overlook, but this filter has neither. Add one of them, or remove it"
        )
    return tests
