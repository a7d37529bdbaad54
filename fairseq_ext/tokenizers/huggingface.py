"""Hugging Face's ``tokenizer.json``."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.tokenizers import schemes, white_space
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
            self._settings = json.dumps(settings)
            self._model = _model_of(self._settings)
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
    def _spellings(self) -> pa.Array:
        """By id, the tokens that are written for it: mostly just its own."""
        tokens = {number: [token] for token, number in self._ids.items()}
        rows = [tokens.get(number, []) for number in range(max(tokens) + 1)]
        if white_space.LINE_BREAK_BYTE in self._ids:
            rows = list(map(white_space.line_breaks_as_bytes, rows))
        return pa.array(rows, pa.large_list(pa.large_string()))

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

    @cached_property
    def _model_within_row(self) -> Any:
        settings = json.loads(self._settings)
        for name in ("normalizer", "pre_tokenizer"):
            _remove_prefix(settings.get(name) or {})
        return _model_of(json.dumps(settings))

    @cached_property
    def writes_white_space(self) -> bool:
        try:
            [tokens] = self._encoded(self._model, [white_space.PROBE]).to_pylist()
        except Exception:  # A model without an unknown token raises for what it lacks.
            return False
        return white_space.spells_probe(tokens)

    def split(self, lines: list[str]) -> list[list[str]]:
        return self._encoded(self._model, [line.strip() for line in lines]).to_pylist()

    def split_array(self, lines: pa.Array) -> pa.Array:
        return self._encoded(self._model, list(map(str.strip, lines.to_pylist())))

    def split_exactly(
        self, texts: list[str], *, continues: bool = False
    ) -> list[list[str]]:
        if not self.writes_white_space:
            return self.split(texts)
        model = self._model_within_row if continues else self._model
        return self._encoded(model, texts).to_pylist()

    def _encoded(self, model: Any, texts: list[str]) -> pa.Array:
        # Text by text: a batch would start threads, which a forked worker lacks.
        encode = model.encode
        rows = [encode(text, add_special_tokens=False).ids for text in texts]
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        spelt, starts = self._spellings.take(ids), offsets_of(list(map(len, rows)))
        return pa.LargeListArray.from_arrays(spelt.offsets.take(starts), spelt.values)

    def join(self, tokens: list[str]) -> str:
        lines = (line for part in self._decoded(tokens) for line in part.splitlines())
        return " ".join(filter(None, map(str.strip, lines)))

    def join_exactly(self, tokens: list[str]) -> str:
        if not self.writes_white_space:
            return self.join(tokens)
        return "".join(self._decoded(tokens))

    def _decoded(self, tokens: list[str]) -> Iterator[str]:
        """Yield the text of each run of its own tokens, and other tokens unchanged."""
        for is_own, run in itertools.groupby(tokens, self._ids.__contains__):
            if is_own:
                ids = [self._ids[token] for token in run]
                yield self._model.decode(ids, skip_special_tokens=False)
            else:
                yield from run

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


def _model_of(settings: str) -> Any:
    model = library("tokenizers", "tokenizers").Tokenizer.from_str(settings)
    # From release 1.0, only a compiled tokenizer encodes.
    return model.compile() if hasattr(model, "compile") else model


def _remove_prefix(step: dict[str, Any]) -> None:
    """Stop a normalizer or a pre-tokenizer from putting a space before the text."""
    if "add_prefix_space" in step:
        step["add_prefix_space"] = False
    if step.get("type") == "Metaspace":
        step["prepend_scheme"] = "never"
    if step.get("type") == "Prepend":
        step.update(type="Sequence", normalizers=[])
        del step["prepend"]
    for inner in step.get("normalizers") or step.get("pretokenizers") or ():
        _remove_prefix(inner)
