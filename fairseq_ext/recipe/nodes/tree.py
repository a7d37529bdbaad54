"""A whole recipe, once it has been checked."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fairseq_ext.recipe.nodes.kinds import Node
from fairseq_ext.recipe.nodes.tokenizer_keys import TokenizerSetting

SPLIT_KINDS = ("train", "valid", "test")
#: The checks before training, by the names that ``allow`` takes.
CHECKS = ("blank_sides", "leaks", "unknown_words", "untagged_directions")


def split_kind(split: str) -> str | None:
    """Return the train, valid or test that a split's name begins with."""
    return next((kind for kind in SPLIT_KINDS if split.startswith(kind)), None)


@dataclass(frozen=True)
class Recipe:
    path: Path
    splits: dict[str, Node]
    #: The fields whose languages are put before each source, in order; or the one name
    #: of a released model's layout.
    language_tags: list[str]
    #: The tokenizer named at the top of the recipe, if any.
    tokenizer: TokenizerSetting | None
    #: The checks that are not to stop training.
    allowed: list[str]
    #: What the file held when it was read.
    text: str

    @property
    def validation_splits(self) -> list[str]:
        return [name for name in self.splits if split_kind(name) == "valid"]

    @property
    def training_roots(self) -> list[Node]:
        return [
            root for name, root in self.splits.items() if split_kind(name) == "train"
        ]

    def walk(self) -> Iterator[Node]:
        for root in self.splits.values():
            yield from root.walk()

    def corpora(self) -> list[Node]:
        return [node for root in self.splits.values() for node in root.corpora()]

    def tags(self) -> list[str]:
        """Return the symbols that the recipe's maps put into rows, each once."""
        steps = (step for node in self.walk() for step in node.steps)
        return list(dict.fromkeys(tag for step in steps for tag in step.tags))


def language_tag(language: str) -> str:
    return f"__{language}__"
