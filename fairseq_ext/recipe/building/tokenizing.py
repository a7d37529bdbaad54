"""Choosing the tokenizer of each field of a corpus: the recipe's, or the flags'."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.functions import preprocessing, resolve
from fairseq_ext.recipe.nodes import FilesNode, Node, Pair, PythonNode
from fairseq_ext.recipe.nodes.tokenizer_keys import TokenizerSetting
from fairseq_ext.tokenizers import UNKNOWN, Tokenizer, TokenizerSpec, schemes

logger = logging.getLogger(__name__)

#: The lines that show whether text is tokenised, and those that two tokenizers are
#: compared on.
_SAMPLED_LINES, _COMPARED_LINES = 1000, 100


def spec_of(node: Node) -> TokenizerSpec | None:
    """Return a corpus's tokenizer, or None if the recipe gives it none."""
    setting = node.tokenizer if isinstance(node, (FilesNode, PythonNode)) else None
    return None if setting is None else TokenizerSpec.of(setting)


@dataclass
class TextFlags:
    """fairseq's ``--bpe`` and ``--tokenizer``, where a run has them."""

    #: The flags as they were typed, for messages.
    names: str
    #: The marks of text that has been through them already.
    scheme: schemes.Scheme | None
    #: Returns them as a value of ``tokenizer``. It may have to download files.
    read: Callable[[], TokenizerSetting]
    #: The flags for which there is no such value, as they were typed.
    refused: str = ""

    @cached_property
    def setting(self) -> TokenizerSetting:
        return self.read()


class Tokenizers:
    """Chooses tokenizers, and builds each once for all corpora.

    Args:
        flags: They tokenise the raw text of a corpus that has no tokenizer.
        is_training: If so, a corpus's own tokenizer must agree with the flags. In
            decoding, they may be there only to join the hypotheses.
    """

    def __init__(
        self, flags: TextFlags | None = None, is_training: bool = True
    ) -> None:
        self.flags, self._is_training = flags, is_training
        self._built: dict[TokenizerSpec, Tokenizer] = {}
        self._sides: dict[tuple[TokenizerSpec, str, str | None], Tokenizer] = {}
        self._agreeing: set[Tokenizer] = set()
        self._chosen: dict[tuple[str, str], Tokenizer] = {}

    def add(self, spec: TokenizerSetting | TokenizerSpec, tokenizer: Tokenizer) -> None:
        """Let a tokenizer stand for a spec whose file has not been written yet."""
        self._built[TokenizerSpec.of(spec)] = tokenizer

    def choose(
        self,
        node: Node,
        field: str,
        pair: Pair | None,
        sample: Callable[[], list[str]] = list,
    ) -> Tokenizer:
        """Return the tokenizer for a field, whose first lines ``sample`` gives."""
        flags, own = self.flags, spec_of(node)
        if own and own.is_sided and pair is None:
            raise ValueError(
                "a `tokenizer` for each side is for translation. Give one tokenizer"
            )
        language = pair[field == "target"] if pair else None
        spec = own.side(field) if own else TokenizerSpec()
        lines = partial(_preprocessed, sample, node, node.language_of(field, pair))
        if flags and not own and _needs_flags(lines(), flags, node):
            spec = TokenizerSpec.of(flags.setting)
        tokenizer = self._side(spec, field, language)
        has_both = own is not None and not spec.is_space and self._is_training
        if flags and has_both and tokenizer not in self._agreeing:
            if not flags.refused:
                theirs = self._side(TokenizerSpec.of(flags.setting), field, language)
                _check_agreement(tokenizer, theirs, lines(), flags)
            # A function may do just what the flags say. They then serve in decoding.
            elif spec.kind != "python":
                raise ValueError(
                    f"{flags.refused} cannot be honoured, as this corpus has its own "
                    "`tokenizer`. Remove one or the other"
                )
            self._agreeing.add(tokenizer)
        self._chosen[node.identity, field] = tokenizer
        return tokenizer

    def chosen(self, node: Node, field: str) -> Tokenizer | None:
        """Return the tokenizer that was chosen for a field; None if it was not text."""
        return self._chosen.get((node.identity, field))

    def _side(self, spec: TokenizerSpec, field: str, language: str | None) -> Tokenizer:
        if spec not in self._built:
            self._built[spec] = spec.build(resolve)
        key = spec, field, language
        if key not in self._sides:
            self._sides[key] = self._built[spec].side(field, language)
        return self._sides[key]


def first_lines(texts: Sequence[Text]) -> list[str]:
    """Return a sample of a field's first lines, none of them blank."""
    for block in (block for text in texts for block in text.blocks()):
        if lines := list(filter(str.strip, block[:_SAMPLED_LINES].to_pylist())):
            return lines
    return []


def _preprocessed(
    sample: Callable[[], list[str]], node: Node, language: str | None
) -> list[str]:
    lines, steps = sample(), node.preprocess if isinstance(node, FilesNode) else ()
    for step in preprocessing(steps, language):
        lines = list(map(step, lines))
    return lines


def _needs_flags(lines: list[str], flags: TextFlags, node: Node) -> bool:
    """Say whether text is raw, so that the flags must tokenise it."""
    if flags.scheme and flags.scheme.is_in(lines):
        logger.info("%s has been through %s already", node.context, flags.names)
        return False
    if flags.refused:
        raise ValueError(
            f"{flags.refused} cannot be honoured for a recipe's text. Give the corpus "
            "a `tokenizer`; if its text is tokenised already, `tokenizer: space`"
        )
    return True


def _check_agreement(
    ours: Tokenizer, theirs: Tokenizer, lines: list[str], flags: TextFlags
) -> None:
    # A recipe's SentencePiece keeps a literal <unk> whole, and the flag's does not.
    lines = [line for line in lines[:_COMPARED_LINES] if UNKNOWN not in line]
    for line, *rows in zip(lines, ours.split(lines), theirs.split(lines), strict=True):
        if list(rows[0]) != rows[1]:
            raise ValueError(
                f"{flags.names} cannot be honoured, as this corpus's `tokenizer` cuts "
                f"the line {line[:80]!r} differently. Remove one or the other"
            )
