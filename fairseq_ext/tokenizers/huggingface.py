"""Hugging Face's ``tokenizer.json``."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import PathLike
from fairseq_ext.tokenizers import schemes
from fairseq_ext.tokenizers.base import (
    WORD_START,
    Tokenizer,
    library,
    read_model,
)

# How SentencePiece-like and byte-level models spell the space before a word.
_SPACES = {WORD_START: schemes.SENTENCEPIECE, "\u0120": schemes.BYTE_LEVEL}


class HuggingFaceTokenizer(Tokenizer):
    """Gives a tokenizer's token strings, with no special tokens around them."""

    def __init__(self, path: PathLike) -> None:
        file, content, checksum = read_model(path, "the tokenizer")
        tokenizers = library("tokenizers", "tokenizers")
        try:
            # The recipe decides lengths, and dropout would put random tokens in
            # the cache.
            settings = json.loads(content)
            settings.update(truncation=None, padding=None)
            if settings["model"].get("dropout"):
                settings["model"]["dropout"] = None
            model = tokenizers.Tokenizer.from_str(json.dumps(settings))
            # From release 1.0, only a compiled tokenizer encodes.
            self._model = model.compile() if hasattr(model, "compile") else model
        except Exception as error:  # The library raises no narrower class.
            raise ValueError(
                f"{file} is not a tokenizer.json that tokenizers "
                f"{tokenizers.__version__} can read ({error!r:.200}). For GPT-2's "
                "encoder.json or vocab.json, write `tokenizer: {gpt2: FOLDER}`"
            ) from None
        self._continuation = settings["model"].get("continuing_subword_prefix")
        self.key, self._file = digest("tokenizer.json", checksum), file

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(self._model.get_vocab())

    @cached_property
    def _tokens(self) -> dict[int, str]:
        return {number: token for token, number in self._ids.items()}

    @cached_property
    def _space(self) -> str | None:
        """The character that its tokens have for a space, if they have one."""
        counts = {s: sum(token.startswith(s) for token in self._ids) for s in _SPACES}
        space = max(_SPACES, key=counts.__getitem__)
        return space if counts[space] > 0.02 * len(self._ids) else None

    @cached_property
    def scheme(self) -> schemes.Scheme | None:  # type: ignore[override]
        if self._continuation:
            pattern = rf"(^| ){re.escape(self._continuation)}\S"
            return schemes.WORDPIECE._replace(pattern=pattern)
        return _SPACES.get(self._space or "")

    def split(self, lines: list[str]) -> list[list[str]]:
        # Line by line: a batch would start threads, which a forked worker lacks.
        encode, token = self._model.encode, self._tokens.__getitem__
        rows = (encode(line.strip(), add_special_tokens=False) for line in lines)
        return [list(map(token, row.ids)) for row in rows]

    def join(self, tokens: list[str]) -> str:
        parts: list[str] = []
        for is_own, run in itertools.groupby(tokens, self._ids.__contains__):
            if is_own:
                ids = [self._ids[token] for token in run]
                parts += self._model.decode(ids, skip_special_tokens=False).splitlines()
            else:
                parts += run
        return " ".join(filter(None, map(str.strip, parts)))

    def could_give(self, tokens: list[str]) -> bool:
        return all(token in self._ids for token in tokens)

    def check_dictionary(self, symbols: Sequence[str]) -> None:
        numbers = [symbol for symbol in symbols if symbol.isdigit()]
        are_ids = sum(number not in self._ids for number in numbers) > len(symbols) / 2
        if are_ids:
            raise ValueError(
                f"the dictionary lists GPT-2's ids, but {self._file} gives the text of "
                "each token. Write `tokenizer: {gpt2: FOLDER}`, with the folder of "
                "openai-community/gpt2"
            )

    def symbols(self) -> Sequence[str]:
        return list(self._ids)

    def word_starts(self, symbols: Sequence[str]) -> list[bool]:
        if self._continuation:
            return [not symbol.startswith(self._continuation) for symbol in symbols]
        return [symbol.startswith(self._space or "") for symbol in symbols]
