"""From raw text to a model's tokens and back, as in its training."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from typing import Any

from fairseq.data import Dictionary

from fairseq_ext.cache.fingerprint import digest, function_key
from fairseq_ext.recipe.build.tokenizing import TextFlags, tokenizer_of
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import Pair, Recipe, split_kind
from fairseq_ext.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

#: ``tokenizer`` and ``preprocess``, as a recipe's node has them.
TextSetting = dict[str, Any]


def text_setting(
    recipe: Recipe, pair: Pair | None, flags: TextFlags | None = None
) -> TextSetting | None:
    """Return how a recipe cuts its training text, unless it only splits on spaces."""
    roots = [
        root for name, root in recipe.splits.items() if split_kind(name) == "train"
    ]
    nodes = [n for root in roots for n in root.walk() if not n.children]
    nodes = [node for node in nodes if node.kind in ("text", "records", "python")]
    nodes = [n for n in nodes if n.options.get("pair", pair) == pair] or nodes
    # A corpus that is split on spaces beside one that is not has been cut beforehand.
    cut = [n for n in nodes if n.options.get("tokenizer", "space") != "space"]
    tokenizer = _shared([n.options["tokenizer"] for n in cut]) or recipe.tokenizer
    has_bare_text = any("tokenizer" not in n.options for n in nodes)
    if flags and not flags.refused and has_bare_text and not cut:
        tokenizer = flags.setting
    if cut and tokenizer is None:
        logger.warning(
            "the training corpora have several tokenizers, so checkpoints will hold "
            "none. Name the one for decoding at the top of the recipe"
        )
    steps = _shared([node.options.get("preprocess") for node in cut or nodes])
    if tokenizer in (None, "space") and not steps:
        return None
    return {"tokenizer": tokenizer, "preprocess": steps or []}


def _shared(values: list[Any]) -> Any:
    return values[0] if values and values.count(values[0]) == len(values) else None


class InputTokenizer(Tokenizer):
    """Prepares and cuts raw lines, and lets those through that are cut already."""

    def __init__(self, tokenizer: Tokenizer, steps: list[Any]) -> None:
        self._tokenizer, self._steps = tokenizer, steps
        keys = [tokenizer.key, *map(function_key, steps)]
        self.key = None if None in keys else digest("input", keys)

    def side(self, field: str, language: str | None = None) -> Tokenizer:
        return InputTokenizer(self._tokenizer.side(field, language), self._steps)

    def word_starts(self, symbols: Sequence[str]) -> list[bool] | None:
        return self._tokenizer.word_starts(symbols)

    def split(self, lines: list[str]) -> list[list[str]]:
        prepared = lines
        for step in self._steps:
            prepared = list(map(step, prepared))
        return [
            line.split() if self._tokenizer.is_cut(line) else tokens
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
        self.tokenizer = tokenizer_of(setting["tokenizer"])
        steps = [resolve(function) for function in setting["preprocess"]]
        self.input = InputTokenizer(self.tokenizer, steps)
        source, target = pair or (None, None)
        self._source = self.input.side("source", source)
        self._target = self.tokenizer.side("target", target)

    def without_moses(self) -> TextCodec:
        """Return the codec for a run whose ``--tokenizer`` splits and joins words."""
        tokenizer = _without_moses(self._setting["tokenizer"])
        if tokenizer == self._setting["tokenizer"]:
            return self
        setting = {**self._setting, "tokenizer": tokenizer}
        return TextCodec(setting, self._dictionary, self._pair)

    def encode(self, line: str) -> str:
        return " ".join(map(self._unbroken, self._source.split([line])[0]))

    def decode(self, tokens: str) -> str:
        return self._target.join(tokens.split(" "))

    def _unbroken(self, token: str) -> str:
        """Give a token with white space in it a second spelling, which has none."""
        spelling = re.sub(r"\s", lambda space: f"\0{ord(space[0])}\0", token)
        if spelling != token and self._dictionary is not None:
            self._dictionary.indices[spelling] = self._dictionary.index(token)
        return spelling


def _without_moses(setting: Any) -> Any:
    if not isinstance(setting, dict):
        return setting
    kept = {k: _without_moses(v) for k, v in setting.items() if k != "moses"}
    return kept or "space"


class MissingCodec:
    """Says why text cannot be cut or joined, to whoever tries."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, line: str) -> str:
        raise ImportError(self._reason)

    decode = encode
