"""The changes to raw text that a node's ``augment`` may list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, dataclass

from fairseq_ext.recipe.nodes.keys import key
from fairseq_ext.recipe.nodes.steps import ListedStep, read_steps
from fairseq_ext.recipe.nodes.values import (
    Function,
    read_function,
    read_probability,
    read_texts,
)
from fairseq_ext.recipe.nodes.yaml_reader import Value


@dataclass(frozen=True, kw_only=True, eq=False)
class Change(ListedStep):
    """A change to the text of a share ``p`` of the rows."""

    p: float = key(read_probability, MISSING)
    #: The fields to change. Each change has its own default.
    field: Sequence[str] = key(read_texts, ())


@dataclass(frozen=True, kw_only=True, eq=False)
class CaseChange(Change):
    #: The language whose rules of case apply. By default, each field's own.
    language: str | None = key(Value.text)


class UpperCase(CaseChange):
    name = "upper_case"


class TitleCase(CaseChange):
    name = "title_case"


class LowerCase(CaseChange):
    name = "lower_case"


class StripPunctuation(Change):
    name = "strip_punctuation"


@dataclass(frozen=True, kw_only=True, eq=False)
class Typos(Change):
    name = "typos"
    #: The chance of a typo in each word of a chosen row.
    words: float = key(read_probability, 0.1)


@dataclass(frozen=True, kw_only=True, eq=False)
class PythonChange(Change):
    name = "python"
    p: float = key(read_probability, 1)
    function: Function = key(read_function, MISSING)


CHANGES = [UpperCase, TitleCase, LowerCase, StripPunctuation, Typos, PythonChange]


def read_changes(value: Value) -> list[Change]:
    return read_steps(value, CHANGES, "change", example="upper_case: 0.05")
