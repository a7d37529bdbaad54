"""What a recipe says, once it has been checked."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Pair = tuple[str, str]
SPLIT_KINDS = ("train", "valid", "test")


def split_kind(split: str) -> str | None:
    """Return the train, valid or test that a split's name begins with."""
    return next((kind for kind in SPLIT_KINDS if split.startswith(kind)), None)


class Function(NamedTuple):
    """``module:function``, to be looked for in ``folder`` first."""

    name: str
    folder: Path


class Step(NamedTuple):
    """One map of a node."""

    name: str
    options: dict[str, Any]
    where: str


@dataclass
class Node:
    """A corpus, or a mix of nodes. ``options`` holds its keys, inherited ones too."""

    #: ``german/news``; a split that is one corpus has the split's name.
    name: str
    kind: str
    where: str
    options: dict[str, Any]
    children: dict[str, Node] = field(default_factory=dict)
    #: The splits that its ``not_in`` stands for.
    held_out: list[str] = field(default_factory=list)
    #: Where each of its own keys stands.
    lines: dict[str, str] = field(default_factory=dict, repr=False)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    @property
    def steps(self) -> list[Step]:
        return list(self.options.get("map", ()))

    @property
    def context(self) -> str:
        return f"{self.where}: corpus {self.name!r}"

    def describe(self) -> dict[str, str]:
        """Return each setting as text, but for paths: data may move between runs."""
        settings = {}
        for node in self.walk():
            shown = {**node.options, "kind": node.kind}
            # The data's checksum shows what this does, and a run from before there
            # were documents needs it in order to resume.
            shown.pop("documents", None)
            if node.children:
                shown["corpora"] = list(node.children)
            for key, value in shown.items():
                if _shown(value) not in (None, [None]):
                    settings[f"`{key}` of {node.name}"] = str(_shown(value))
        return settings


def _shown(value: Any) -> Any:
    if isinstance(value, Step):
        return {value.name: _shown(value.options)}
    if isinstance(value, Function):
        return value.name
    if isinstance(value, dict):
        return {key: _shown(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list):
        return [_shown(item) for item in value]
    if isinstance(value, set):
        return sorted(map(str, value))
    if isinstance(value, float) and value == int(value) and value > 1:
        return int(value)
    return None if isinstance(value, Path) else value


@dataclass
class Recipe:
    path: Path
    splits: dict[str, Node]
    #: The fields whose languages are put before each source, in order; or the one name
    #: of a released model's layout.
    language_tags: list[str]
    #: The SentencePiece model named at the top, if any.
    tokenizer: Any

    @property
    def validation_splits(self) -> list[str]:
        return [name for name in self.splits if split_kind(name) == "valid"]

    def walk(self) -> Iterator[Node]:
        for root in self.splits.values():
            yield from root.walk()


def language_tag(language: str) -> str:
    return f"__{language}__"
