"""Declaring a recipe key once: as a field of the dataclass that it belongs to."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from typing_extensions import dataclass_transform

from fairseq_ext.recipe.nodes.values import Function, Reader, read_mapping
from fairseq_ext.recipe.nodes.yaml_reader import Value

_S = TypeVar("_S", bound="Settings")


class Key(NamedTuple):
    """The declaration of one key. :func:`key` explains the attributes."""

    read: Reader
    default: Any
    inherited: bool
    saved: bool
    cached: bool
    for_table: bool
    #: The dataclass field that holds the value.
    attribute: str = ""


def key(
    read: Reader,
    default: Any = None,
    *,
    name: str | None = None,
    inherited: bool = False,
    saved: bool = True,
    cached: bool = True,
    for_table: bool = False,
) -> Any:
    """Declare a field of a :class:`Settings` dataclass as a recipe key.

    A key that a recipe leaves unset is in no saved position and no cache key, so a
    new key changes nothing that users have stored.

    Args:
        read: Checks the key's YAML value and returns the field's value.
        default: The value of an unset key. ``MISSING`` makes the key required.
        name: The key's name in a recipe, if that is not the field's name.
        inherited: Whether a mix hands the key down to its corpora.
        saved: Whether the saved position holds the value, so that a run which is
            resumed with another value is noticed.
        cached: Whether the value can change the cache entries of the corpus's files.
        for_table: Whether it is passed to ``RecordDataset``, under the same name.
    """
    declared = Key(read, default, inherited, saved, cached, for_table)
    metadata = {"key": declared, "name": name}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """A mapping of the recipe. Each subclass is a dataclass, with a field for a key."""

    #: The file and line of each key that the recipe sets, inherited keys included.
    lines: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False)(cls)

    @classmethod
    @functools.cache
    def declared_keys(cls) -> dict[str, Key]:
        return {
            field.metadata["name"] or field.name: field.metadata["key"]._replace(
                attribute=field.name
            )
            for field in dataclasses.fields(cls)
            if "key" in field.metadata
        }

    @classmethod
    def required_keys(cls) -> list[str]:
        keys = cls.declared_keys()
        return [name for name in keys if keys[name].default is MISSING]

    @classmethod
    def from_keys(
        cls: type[_S], values: Mapping[str, Any], lines: Mapping[str, str], **other: Any
    ) -> _S:
        """Make one from checked values, by key. ``other`` are the other fields."""
        keys = cls.declared_keys()
        fields = {keys[name].attribute: value for name, value in values.items()}
        return cls(lines=lines, **fields, **other)

    @classmethod
    def read(cls: type[_S], value: Value, **other: Any) -> _S:
        """Read and check a YAML mapping. ``other`` are the fields that are no keys."""
        readers = {name: key.read for name, key in cls.declared_keys().items()}
        values = read_mapping(value, readers, *cls.required_keys())
        lines = {name: value.entries()[name].where for name in values}
        return cls.from_keys(values, lines, **other)

    def has(self, name: str) -> bool:
        """Say whether a key was set, even if only to its default value."""
        key = self.declared_keys().get(name)
        if key is None:
            return False
        return name in self.lines or getattr(self, key.attribute) != key.default

    def set_keys(self, wanted: Callable[[Key], bool] | None = None) -> dict[str, Any]:
        """Return the value of each key that was set, or of the ``wanted`` ones."""
        return {
            name: getattr(self, key.attribute)
            for name, key in self.declared_keys().items()
            if self.has(name) and (wanted is None or wanted(key))
        }

    def saved_form(self) -> Any:
        """Return the settings as plain values, for the saved position."""
        return saved_form(self.set_keys(lambda key: key.saved))


def saved_form(value: Any) -> Any:
    """Return a key's value as plain values, whose text a saved position holds.

    Paths become None, since data may move between runs. Checkpoints compare the text,
    so what this returns for an existing key must never change.
    """
    if isinstance(value, Settings):
        return value.saved_form()
    if isinstance(value, Function):
        return value.name
    if isinstance(value, dict):
        return {name: saved_form(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, list):
        return [saved_form(item) for item in value]
    if isinstance(value, set):
        return sorted(map(str, value))
    if isinstance(value, float) and value == int(value) and value > 1:
        return int(value)
    return None if isinstance(value, Path) else value
