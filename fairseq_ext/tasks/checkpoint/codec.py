"""Turning raw text into a model's tokens and back, as in its training."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from typing import Any

from fairseq.data import Dictionary

from fairseq_ext.cache.fingerprint import digest, function_key
from fairseq_ext.recipe.build.tokenizing import TextFlags
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import FilesNode, Pair, PythonNode, Recipe
from fairseq_ext.tokenizers import Tokenizer, TokenizerSpec

logger = logging.getLogger(__name__)

#: ``tokenizer`` and ``preprocess``, as a recipe's node has them.
TextSetting = dict[str, Any]


def text_setting(
    recipe: Recipe, pair: Pair | None, flags: TextFlags | None = None
) -> TextSetting | None:
    """Return how a recipe tokenises its training text, unless only on spaces."""
    corpora = [node for root in recipe.training_roots for node in root.corpora()]
    nodes = [node for node in corpora if isinstance(node, FilesNode | PythonNode)]
    nodes = [node for node in nodes if node.pair in (None, pair)] or nodes
    # Beside raw text, a corpus that is split on spaces was tokenised beforehand.
    raw = [node for node in nodes if node.tokenizer not in (None, "space")]
    tokenizer = _shared([node.tokenizer for node in raw]) or recipe.tokenizer
    has_unnamed = any(node.tokenizer is None for node in nodes)
    if flags and not flags.refused and has_unnamed and not raw:
        tokenizer = flags.setting
    if raw and tokenizer is None:
        logger.warning(
            "the training corpora have several tokenizers, so checkpoints will hold "
            "none. Name the one for decoding at the top of the recipe"
        )
    steps = _shared(
        [list(n.preprocess) if isinstance(n, FilesNode) else [] for n in raw or nodes]
    )
    if tokenizer in (None, "space") and not steps:
        return None
    return {"tokenizer": tokenizer, "preprocess": steps or []}


def _shared(values: list[Any]) -> Any:
    """Return the value if all are equal, and otherwise None."""
    return values[0] if values and values.count(values[0]) == len(values) else None


class InputTokenizer(Tokenizer):
    """Preprocesses and tokenises raw lines. A tokenised line passes unchanged."""

    def __init__(self, tokenizer: Tokenizer, steps: list[Any]) -> None:
        self._tokenizer, self._steps = tokenizer, steps
        keys = [tokenizer.key, *map(function_key, steps)]
        self.key = None if None in keys else digest("input", keys)

    def side(self, field: str, language: str | None = None) -> Tokenizer:
        return InputTokenizer(self._tokenizer.side(field, language), self._steps)

    def check_dictionary(self, symbols: Sequence[str]) -> None:
        self._tokenizer.check_dictionary(symbols)

    def word_starts(self, symbols: Sequence[str]) -> list[bool] | None:
        return self._tokenizer.word_starts(symbols)

    def split(self, lines: list[str]) -> list[list[str]]:
        prepared = lines
        for step in self._steps:
            prepared = list(map(step, prepared))
        return [
            line.split() if self._tokenizer.is_tokenized(line) else tokens
            for line, tokens in zip(lines, self._tokenizer.split(prepared), strict=True)
        ]


class TextCodec:
    """Stands in for fairseq's ``--bpe``, whose tokens are separated by spaces."""

    def __init__(
        self,
        setting: TextSetting,
        dictionary: Dictionary | None,
        pair: Pair | None = None,
    ) -> None:
        self._setting, self._dictionary, self._pair = setting, dictionary, pair
        self.tokenizer = TokenizerSpec.of(setting["tokenizer"]).build(resolve)
        steps = [resolve(function) for function in setting["preprocess"]]
        self.input = InputTokenizer(self.tokenizer, steps)
        source, target = pair or (None, None)
        self._source = self.input.side("source", source)
        self._target = self.tokenizer.side("target", target)
        if dictionary is not None:
            self.tokenizer.side("source", source).check_dictionary(dictionary.symbols)

    def without_moses(self) -> TextCodec:
        """Return the codec for a run whose ``--tokenizer`` splits and joins words."""
        spec = TokenizerSpec.of(self._setting["tokenizer"])
        if spec.without_moses() == spec:
            return self
        setting = {**self._setting, "tokenizer": spec.without_moses()}
        return TextCodec(setting, self._dictionary, self._pair)

    def encode(self, line: str) -> str:
        return " ".join(map(self._without_spaces, self._source.split([line])[0]))

    def decode(self, tokens: str) -> str:
        return self._target.join(tokens.split(" "))

    def _without_spaces(self, token: str) -> str:
        """Return an alias without white space, on which fairseq would split a token."""
        spelling = re.sub(r"\s", lambda space: f"\0{ord(space[0])}\0", token)
        if spelling != token and self._dictionary is not None:
            self._dictionary.indices[spelling] = self._dictionary.index(token)
        return spelling


class MissingCodec:
    """Stands in for a codec that could not be loaded, and raises the reason on use."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, line: str) -> str:
        raise ImportError(self._reason)

    decode = encode
