"""Joining each row's tokens by the rules of its own language, and not those of -t."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from fairseq.data.encoders import moses_tokenizer

from fairseq_ext.core.languages import language_of
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.tasks.checkpoint.codec import TextCodec


def for_pair(decoder: Any, pair: Pair | None) -> Any:
    """Return a task's ``--bpe`` or ``--tokenizer`` for rows of these languages."""
    if isinstance(decoder, RowDecoder):
        return for_pair(decoder.default, pair)
    if pair and isinstance(decoder, TextCodec):
        return decoder.for_pair(pair)
    if pair and isinstance(decoder, moses_tokenizer.MosesTokenizer):
        codes = (known.code if (known := language_of(c)) else c for c in pair)
        settings = decoder.cfg
        return _moses(*codes, settings.moses_no_dash_splits, settings.moses_no_escape)
    return decoder


@functools.cache
def _moses(source: str, target: str, no_dash_splits: bool, no_escape: bool) -> Any:
    settings = moses_tokenizer.MosesTokenizerConfig(
        source_lang=source,
        target_lang=target,
        moses_no_dash_splits=no_dash_splits,
        moses_no_escape=no_escape,
    )
    return moses_tokenizer.MosesTokenizer(settings)


class RowDecoder:
    """Stands in for ``--bpe`` or ``--tokenizer``, where corpora differ in language.

    fairseq-generate gives ``decode`` a line, and does not say whose it is. So before
    each batch's lines, ``expect`` is told their corpora.
    """

    def __init__(self, decoder: Any, pairs: Sequence[Pair | None]) -> None:
        self.default = decoder
        self._by_corpus = [for_pair(decoder, pair) for pair in pairs]
        self._coming: collections.deque[int] = collections.deque()

    def expect(self, owners: Iterable[int]) -> None:
        self._coming = collections.deque(owners)

    def encode(self, line: str) -> Any:
        return self.default.encode(line)

    def decode(self, line: str) -> Any:
        own = self._by_corpus[self._coming.popleft()] if self._coming else self.default
        return own.decode(line)
