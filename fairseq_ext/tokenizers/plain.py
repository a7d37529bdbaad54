"""Tokenizers that need no model."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.cache.fingerprint import digest, function_key
from fairseq_ext.tokenizers.base import SpacedTokenizer, Tokenizer


class SpaceTokenizer(Tokenizer):
    """Splits on white space, as ``str.split`` and fairseq do."""

    key = "space"
    holds_gil = False

    def split(self, lines: list[str]) -> list[list[str]]:
        return [line.split() for line in lines]

    def split_array(self, lines: pa.Array) -> pa.Array:
        return pc.utf8_split_whitespace(lines)


class LetterTokenizer(SpacedTokenizer):
    """Spells words for CTC as fairseq does, with ``|`` after each."""

    key = "letters"

    def spaced(self, lines: list[str]) -> list[str]:
        return [line if line.endswith(" |") else _spelt(line) for line in lines]


def _spelt(line: str) -> str:
    # An accent is one letter with its vowel, however it was typed.
    words = unicodedata.normalize("NFC", line).split()
    return " ".join("|".join([*words, ""]))


class DelimiterTokenizer(Tokenizer):
    """Splits on one string. Spaces around a token, and empty tokens, are dropped."""

    holds_gil = False

    def __init__(self, delimiter: str) -> None:
        if not isinstance(delimiter, str) or not delimiter:
            raise ValueError(f"delimiter must be a non-empty string, not {delimiter!r}")
        self.delimiter = delimiter
        self.key = digest("delimiter", delimiter)

    def split(self, lines: list[str]) -> list[list[str]]:
        rows = (map(str.strip, line.split(self.delimiter)) for line in lines)
        return [[token for token in row if token] for row in rows]

    def split_array(self, lines: pa.Array) -> pa.Array:
        rows = pc.split_pattern(lines, self.delimiter)
        return type(rows).from_arrays(
            rows.offsets, pc.utf8_trim_whitespace(rows.values)
        )


class FunctionTokenizer(Tokenizer):
    """Calls a function from a line to its tokens."""

    def __init__(self, function: Callable[[str], list[str]]) -> None:
        self.function = function

    @property
    def key(self) -> str | None:  # type: ignore[override]
        return function_key(self.function)

    def split(self, lines: list[str]) -> list[list[str]]:
        return [self.function(line) for line in lines]


class ForeignTokenizer(Tokenizer):
    """Calls an object that has ``split(lines)``, and perhaps a ``key``."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        key = getattr(tokenizer, "key", None)
        name = type(tokenizer).__module__, type(tokenizer).__qualname__
        self.key = None if key is None else digest("object", str(key), name)

    def split(self, lines: list[str]) -> list[list[str]]:
        return list(self._tokenizer.split(lines))
