"""Which tokenizer cuts a field of a corpus: the recipe's, or a flag's."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import FilesNode, Function, Node, Pair, PythonNode
from fairseq_ext.tokenizers import UNKNOWN, Tokenizer, make_tokenizer

logger = logging.getLogger(__name__)

_SAMPLE_LINES = 1000


def tokenizer_of(setting: Any) -> Tokenizer:
    """Return the tokenizer for a value of the recipe's key ``tokenizer``."""
    return make_tokenizer(_resolved(setting))


def _resolved(setting: Any) -> Any:
    if isinstance(setting, dict):
        return {key: _resolved(value) for key, value in setting.items()}
    return resolve(setting) if isinstance(setting, Function) else setting


def _setting_of(node: Node) -> Any:
    return node.tokenizer if isinstance(node, (FilesNode, PythonNode)) else None


def setting_for(node: Node, field: str) -> Any:
    """Return a node's ``tokenizer`` for one field, or None if it has none."""
    setting = _setting_of(node)
    if _is_sided(setting):
        return setting["target" if field == "target" else "source"]
    return setting


def _is_sided(setting: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(setting, dict) and "source" in setting


def paths_in(setting: Any) -> list[Path]:
    """Return the files and folders that a value of ``tokenizer`` names."""
    if isinstance(setting, (dict, list)):
        values = setting.values() if isinstance(setting, dict) else setting
        return [path for value in values for path in paths_in(value)]
    return [setting] if isinstance(setting, Path) else []


class Signs(NamedTuple):
    """How to tell text that has been cut: over ``share`` of its lines match."""

    pattern: str
    share: float

    def are_in(self, lines: list[str]) -> bool:
        found = sum(bool(re.search(self.pattern, line)) for line in lines)
        return found > self.share * len(lines)


@dataclass
class TextFlags:
    """fairseq's ``--bpe`` and ``--tokenizer``, where a run has them."""

    #: As they were typed.
    names: str
    #: What shows that text has been through them already.
    signs: Signs | None
    #: Returns them as a value of ``tokenizer``. It may have to download files.
    read: Callable[[], Any]
    #: Those of them that no value of ``tokenizer`` stands for.
    refused: str = ""

    @cached_property
    def setting(self) -> Any:
        return self.read()


class Tokenizers:
    """Builds each tokenizer once, for all corpora.

    Args:
        flags: They cut raw text that has no tokenizer.
        is_training: If so, a corpus's own tokenizer must agree with the flags. In
            decoding, they may be there only to join the hypotheses.
    """

    def __init__(
        self, flags: TextFlags | None = None, is_training: bool = True
    ) -> None:
        self.flags, self._is_training = flags, is_training
        self._built: dict[str, Tokenizer] = {}
        self._sides: dict[tuple[str, str, str | None], Tokenizer] = {}
        self._agreeing: set[Tokenizer] = set()
        self._chosen: dict[tuple[str, str, str], Tokenizer] = {}

    def add(self, setting: Any, tokenizer: Tokenizer) -> None:
        """Let a tokenizer stand for a setting whose file is not in place yet."""
        self._built[repr(setting)] = tokenizer

    def choose(
        self,
        node: Node,
        field: str,
        pair: Pair | None,
        sample: Callable[[], list[str]] = list,
    ) -> Tokenizer:
        """Return the tokenizer for a field, whose first lines ``sample`` gives."""
        flags, setting = self.flags, setting_for(node, field)
        if pair is None and _is_sided(_setting_of(node)):
            raise ValueError(
                "a `tokenizer` for each side is for translation. Give one tokenizer"
            )
        language = pair[field == "target"] if pair else None
        is_own = setting not in (None, "space")
        if flags and setting is None and _is_raw(_prepared(sample, node), flags, node):
            setting = flags.setting
        tokenizer = self._side(setting, field, language)
        if flags and is_own and self._is_training and tokenizer not in self._agreeing:
            if not flags.refused:
                theirs = self._side(flags.setting, field, language)
                _check_agreement(tokenizer, theirs, _prepared(sample, node), flags)
            # A function may well do what the flags say, and they then serve decoding.
            elif not (isinstance(setting, dict) and "python" in setting):
                raise ValueError(
                    f"{flags.refused} cannot be honoured, as this corpus has its own "
                    "`tokenizer`. Remove one or the other"
                )
            self._agreeing.add(tokenizer)
        self._chosen[node.where, node.name, field] = tokenizer
        return tokenizer

    def chosen(self, node: Node, field: str) -> Tokenizer | None:
        """Return the tokenizer that has cut a field, if it was text."""
        return self._chosen.get((node.where, node.name, field))

    def _side(self, setting: Any, field: str, language: str | None) -> Tokenizer:
        key = repr(setting), field, language
        if key[0] not in self._built:
            self.add(setting, tokenizer_of(setting))
        if key not in self._sides:
            self._sides[key] = self._built[key[0]].side(field, language)
        return self._sides[key]


def first_lines(texts: Sequence[Text]) -> list[str]:
    for block in (block for text in texts for block in text.blocks()):
        if lines := list(filter(str.strip, block[:_SAMPLE_LINES].to_pylist())):
            return lines
    return []


def _prepared(sample: Callable[[], list[str]], node: Node) -> list[str]:
    lines = sample()
    for step in node.preprocess if isinstance(node, FilesNode) else ():
        lines = list(map(resolve(step), lines))
    return lines


def _is_raw(lines: list[str], flags: TextFlags, node: Node) -> bool:
    if flags.signs and flags.signs.are_in(lines):
        logger.info("%s has been through %s already", node.context, flags.names)
        return False
    if flags.refused:
        raise ValueError(
            f"{flags.refused} cannot be honoured for a recipe's text. Give the corpus "
            "a `tokenizer`; if its text is cut already, `tokenizer: space`"
        )
    return True


def _check_agreement(
    ours: Tokenizer, theirs: Tokenizer, lines: list[str], flags: TextFlags
) -> None:
    lines = [line for line in lines[:100] if UNKNOWN not in line]
    for line, *rows in zip(lines, ours.split(lines), theirs.split(lines), strict=True):
        if list(rows[0]) != rows[1]:
            raise ValueError(
                f"{flags.names} cannot be honoured, as this corpus's `tokenizer` cuts "
                f"the line {line[:80]!r} differently. Remove one or the other"
            )
