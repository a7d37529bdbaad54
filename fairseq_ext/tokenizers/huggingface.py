"""Hugging Face's ``tokenizer.json``."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from functools import cached_property

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import PathLike
from fairseq_ext.tokenizers.base import (
    WORD_START,
    Tokenizer,
    library,
    read_model,
)

# How SentencePiece-like and byte-level models spell the space before a word.
_SPACES = WORD_START, "\u0120"


class HuggingFaceTokenizer(Tokenizer):
    """Gives a tokenizer's token strings, with no special tokens around them."""

    def __init__(self, path: PathLike) -> None:
        file, content, checksum = read_model(path, "the tokenizer")
        tokenizers = library("tokenizers", "tokenizers")
        try:
            # Limits belong to the recipe, and noise must not reach the cache.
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
        self.key = digest("tokenizer.json", checksum)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(self._model.get_vocab())

    @cached_property
    def _tokens(self) -> dict[int, str]:
        return {number: token for token, number in self._ids.items()}

    @cached_property
    def _space(self) -> str | None:
        counts = {s: sum(token.startswith(s) for token in self._ids) for s in _SPACES}
        space = max(_SPACES, key=counts.__getitem__)
        return space if counts[space] > 0.02 * len(self._ids) else None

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

    def is_cut(self, line: str) -> bool:
        mark, tokens = self._continuation or self._space, line.split()
        is_marked = mark and any(t.startswith(mark) and t != mark for t in tokens)
        return bool(is_marked) and all(token in self._ids for token in tokens)

    def symbols(self) -> Sequence[str]:
        return list(self._ids)

    def word_starts(self, symbols: Sequence[str]) -> list[bool]:
        if self._continuation:
            return [not symbol.startswith(self._continuation) for symbol in symbols]
        return [symbol.startswith(self._space or "") for symbol in symbols]
