"""Joining each row's tokens by the rules of its own language, with its tags apart."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from fairseq.data import Dictionary, data_utils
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


def _joined_between_tags(
    line: str, tags: Collection[str], join: Callable[[str], str]
) -> str:
    """Join a line's tokens, and leave a space beside each tag at either end."""
    tokens = line.split(" ")
    words = [at for at, token in enumerate(tokens) if token not in tags] or [0, -1]
    start, stop = words[0], words[-1] + 1
    parts = [*tokens[:start], join(" ".join(tokens[start:stop])), *tokens[stop:]]
    return " ".join(filter(None, parts))


def string_with_tags_apart(
    dictionary: Dictionary,
    tags: Collection[str],
    tokens: Any,
    bpe_symbol: str | None = None,
    **options: Any,
) -> str:
    """Stands in for ``Dictionary.string``, which applies ``--post-process``."""
    line = type(dictionary).string(dictionary, tokens, **options)
    join = functools.partial(data_utils.post_process, symbol=bpe_symbol)
    return _joined_between_tags(line, tags, join)


class RowDecoder:
    """Stands in for ``--bpe`` or ``--tokenizer``, for rows with tags or own languages.

    fairseq-generate gives ``decode`` a line, and does not say whose it is. So before
    each batch's lines, ``expect`` is told their corpora, and which are sources.
    """

    def __init__(
        self, decoder: Any, pairs: Sequence[Pair | None], tags: Collection[str]
    ) -> None:
        self.default, self._tags = decoder, tags
        self._by_corpus = [for_pair(decoder, pair) for pair in pairs]
        self._coming: collections.deque[tuple[int, bool]] = collections.deque()

    def expect(self, lines: Iterable[tuple[int, bool]]) -> None:
        self._coming = collections.deque(lines)

    def encode(self, line: str) -> Any:
        return self.default.encode(line)

    def decode(self, line: str) -> Any:
        if not self._coming:
            return self.default.decode(line)
        owner, is_source = self._coming.popleft()
        join = self._by_corpus[owner].decode
        return _joined_between_tags(line, self._tags, join) if is_source else join(line)
