"""The changes to raw text that a node's ``augment`` may list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING

from fairseq_ext.recipe.nodes.keys import key
from fairseq_ext.recipe.nodes.steps import ListedStep, read_steps
from fairseq_ext.recipe.nodes.values import (
    Function,
    read_function,
    read_probability,
    read_texts,
)
from fairseq_ext.recipe.nodes.yaml_reader import Value, suggestion


class ListedChange(ListedStep):
    """A change to the text of a share ``p`` of the rows."""

    p: float = key(read_probability, MISSING)
    #: The fields to change. Each change has its own default.
    field: Sequence[str] = key(read_texts, ())


class CaseChange(ListedChange):
    #: The language whose rules of case apply. By default, each field's own.
    language: str | None = key(Value.text)


class UpperCaseChange(CaseChange):
    name = "upper_case"


class TitleCaseChange(CaseChange):
    name = "title_case"


class LowerCaseChange(CaseChange):
    name = "lower_case"


class StripPunctuationChange(ListedChange):
    name = "strip_punctuation"


class TyposChange(ListedChange):
    name = "typos"
    #: The chance of a typo in each word of a chosen row.
    words: float = key(read_probability, 0.1)


class PythonChange(ListedChange):
    name = "python"
    p: float = key(read_probability, 1)
    function: Function = key(read_function, MISSING)


CHANGES: list[type[ListedChange]] = [
    UpperCaseChange,
    TitleCaseChange,
    LowerCaseChange,
    StripPunctuationChange,
    TyposChange,
    PythonChange,
]


def read_changes(value: Value) -> list[ListedChange]:
    return read_steps(value, CHANGES, "change", example="upper_case: 0.05")


def read_preprocess(value: Value) -> list[Function | str]:
    """Read a list of functions, and of the names of changes for every row."""
    names = [cls.name for cls in CHANGES if cls is not PythonChange]
    steps: list[Function | str] = []
    for item in value.items():
        text = item.text('a change\'s name, or "module:function"').strip()
        if ":" not in text and text not in names:
            raise item.error(
                f'`preprocess` takes "module:function" or the name of a change, not '
                f"{text!r}. {suggestion(text, names)}"
            )
        steps.append(text if text in names else read_function(item))
    return steps
