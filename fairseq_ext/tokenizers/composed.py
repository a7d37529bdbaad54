"""Tokenizers that are made of others."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence
from functools import cache
from typing import Any

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.languages import language_of
from fairseq_ext.tokenizers import schemes
from fairseq_ext.tokenizers.base import Tokenizer, library


class MosesTokenizer(Tokenizer):
    """Splits words as fairseq's ``--tokenizer moses`` does, before another tokenizer.

    Args:
        then: The tokenizer that gets Moses's output.
        language: The language whose rules for abbreviations and apostrophes apply.
            By default that of the side, or else English.
        escape: Whether to write ``&apos;`` and the like.
        split_dashes: Whether to write ``@-@`` for a hyphen within a word.
    """

    scheme = schemes.MOSES

    def __init__(
        self,
        then: Tokenizer,
        language: str | None = None,
        escape: bool = True,
        split_dashes: bool = True,
    ) -> None:
        library("sacremoses", "moses")
        self._then, self._language = then, language
        self._escape, self._split_dashes = escape, split_dashes
        known = language_of(language)
        self._rules = known.code if known else (language or "en").lower()
        settings = _version(), self._rules, escape, split_dashes
        self.key = then.key and digest("moses", settings, then.key)
        self.files = then.files

    def side(self, field: str, language: str | None = None) -> Tokenizer:
        return MosesTokenizer(
            self._then.side(field, language),
            self._language or language,
            self._escape,
            self._split_dashes,
        )

    def split(self, lines: list[str]) -> list[list[str]]:
        moses = _moses("MosesTokenizer", self._rules)
        options = {"escape": self._escape, "aggressive_dash_splits": self._split_dashes}
        return self._then.split(
            [moses.tokenize(line, return_str=True, **options) for line in lines]
        )

    def join(self, tokens: list[str]) -> str:
        words = self._then.join(tokens).split()
        return str(_moses("MosesDetokenizer", self._rules).detokenize(words))

    def readable(self, tokens: list[str]) -> str:
        return self._then.readable(tokens)

    def is_tokenized(self, line: str) -> bool:
        return super().is_tokenized(line) or self._then.is_tokenized(line)

    def could_give(self, tokens: list[str]) -> bool:
        return self._then.split([" ".join(tokens)]) == [tokens]

    def check_dictionary(self, symbols: Sequence[str]) -> None:
        self._then.check_dictionary(symbols)

    def symbols(self) -> Sequence[str]:
        return self._then.symbols()

    def pieces(self, symbols: Sequence[str]) -> Sequence[str]:
        return self._then.pieces(symbols)

    def word_starts(self, symbols: Sequence[str]) -> list[bool] | None:
        return self._then.word_starts(symbols)


@cache
def _version() -> str:
    """Return sacremoses's version for the cache key: its rules change by release."""
    return importlib.metadata.version("sacremoses")


@cache
def _moses(kind: str, language: str) -> Any:
    return getattr(library("sacremoses", "moses"), kind)(language)


class SidedTokenizer(Tokenizer):
    """Holds one tokenizer for the target, and one for every other field."""

    def __init__(self, source: Tokenizer, target: Tokenizer) -> None:
        self._source, self._target = source, target
        self.files = (*source.files, *target.files)

    def side(self, field: str, language: str | None = None) -> Tokenizer:
        chosen = self._target if field == "target" else self._source
        return chosen.side(field, language)

    def split(self, lines: list[str]) -> list[list[str]]:
        raise ValueError(
            "a tokenizer for each side needs a source and a target. Give one tokenizer"
        )
