"""Lists of named steps, which the keys ``map`` and ``augment`` take."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from fairseq_ext.recipe.nodes.keys import Settings
from fairseq_ext.recipe.nodes.yaml_reader import Value, suggestion

_S = TypeVar("_S", bound="ListedStep")


class ListedStep(Settings):
    """One item of such a list: a name, with or without a mapping of options.

    The first required key may be given alone, as in ``- prepend: <BT>``.
    """

    name: ClassVar[str]
    where: str = dataclasses.field(default="", repr=False)

    def saved_form(self) -> Any:
        return {self.name: super().saved_form()}


def read_steps(
    value: Value, classes: Sequence[type[_S]], noun: str, example: str
) -> list[_S]:
    """Read a list of steps. ``noun`` and ``example`` are for the messages."""
    by_name = {cls.name: cls for cls in classes}
    steps = []
    for item in value.items():
        entries = (
            item.entries(by_name) if item.is_mapping else {item.text(f"a {noun}"): None}
        )
        if len(entries) != 1:
            raise item.error(f"each {noun} is one item of a list, as in `- {example}`")
        [(name, options)] = entries.items()
        if name not in by_name:
            raise item.error(f"unknown {noun} `{name}`. {suggestion(name, by_name)}")
        steps.append(_read_step(by_name[name], item, options))
    return steps


def _read_step(cls: type[_S], item: Value, options: Value | None) -> _S:
    required = cls.required_keys()
    values = {}
    if options is not None and not options.is_empty:
        if options.is_mapping or not required:
            return cls.read(options, where=item.where)
        values[required[0]] = cls.declared_keys()[required[0]].read(options)
    for name in required:
        if name not in values:
            raise item.error(f"`{cls.name}` needs `{name}`")
    return cls.from_keys(values, dict.fromkeys(values, item.where), where=item.where)
