"""From what a user writes for ``tokenizer`` to the tokenizer."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fairseq_ext.tokenizers.base import Tokenizer
from fairseq_ext.tokenizers.bpe_codes import CodesTokenizer
from fairseq_ext.tokenizers.composed import MosesTokenizer, SidedTokenizer
from fairseq_ext.tokenizers.gpt2 import Gpt2Tokenizer
from fairseq_ext.tokenizers.huggingface import HuggingFaceTokenizer
from fairseq_ext.tokenizers.plain import (
    DelimiterTokenizer,
    ForeignTokenizer,
    FunctionTokenizer,
    SpaceTokenizer,
)
from fairseq_ext.tokenizers.sentencepiece import SentencePieceTokenizer

SIDES = ("source", "target")


def make_tokenizer(spec: object = None, *, delimiter: str | None = None) -> Tokenizer:
    """Return the tokenizer that ``spec`` stands for.

    Args:
        spec: None or ``"space"``; the path of a SentencePiece model or of a
            ``tokenizer.json``; a mapping as in a recipe, such as ``{"bpe": "codes"}``;
            a function from a line to its tokens; or an object with ``split(lines)``
            and ``key``, as :class:`Tokenizer` has.
        delimiter: Split on this string. Not together with ``spec``.
    """
    if delimiter is not None:
        if spec is not None:
            raise ValueError("give a tokenizer or a delimiter, not both")
        return DelimiterTokenizer(delimiter)
    if spec is None or spec == "space":
        return SpaceTokenizer()
    if isinstance(spec, Tokenizer):
        return spec
    if isinstance(spec, (str, os.PathLike)):
        return (
            HuggingFaceTokenizer(spec)
            if is_json(spec)
            else SentencePieceTokenizer(spec)
        )
    if callable(getattr(spec, "split", None)) and not isinstance(spec, bytes):
        return ForeignTokenizer(spec)
    if callable(spec):
        return FunctionTokenizer(spec)
    if isinstance(spec, Mapping):
        return _from_mapping(spec)
    raise TypeError(
        "tokenizer must be 'space', the path of a SentencePiece model or of a "
        "tokenizer.json, a mapping such as {'bpe': 'codes'}, a function or an object "
        f"with split(lines), not {reprlib.repr(spec)}"
    )


def is_json(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".json")


_KINDS: dict[str, Callable[..., Tokenizer]] = {
    "sentencepiece": SentencePieceTokenizer,
    "bpe": CodesTokenizer,
    "gpt2": Gpt2Tokenizer,
    "delimiter": DelimiterTokenizer,
    "python": FunctionTokenizer,
}


def fault_in(keys: Collection[str]) -> str | None:
    """Return what is wrong with the keys of a tokenizer's mapping, if anything."""
    keys = set(keys)
    if keys & set(SIDES):
        if keys == set(SIDES):
            return None
        return (
            "a `tokenizer` for each side takes `source` and `target`, and no other key"
        )
    if "keep_unk" in keys and "sentencepiece" not in keys:
        return "`keep_unk` goes with `sentencepiece`"
    kinds = keys - {"moses", "keep_unk"}
    if keys and len(kinds) < 2 and kinds <= set(_KINDS):
        return None
    return (
        f"`tokenizer` takes one of {', '.join(f'`{kind}`' for kind in _KINDS)}, with "
        "or without `moses`; or `source` and `target`"
    )


def _from_mapping(spec: Mapping[str, Any]) -> Tokenizer:
    if fault := fault_in(spec):
        raise ValueError(f"{fault}, but is {reprlib.repr(spec)}")
    if "source" in spec:
        return SidedTokenizer(*(make_tokenizer(spec[side]) for side in SIDES))
    tokenizer: Tokenizer = SpaceTokenizer()
    for kind in set(spec) & set(_KINDS):
        options = {"keep_unk": spec["keep_unk"]} if "keep_unk" in spec else {}
        tokenizer = _KINDS[kind](spec[kind], **options)
    moses = spec.get("moses", False)
    if isinstance(moses, Mapping):
        return MosesTokenizer(tokenizer, **moses)
    if moses:
        return MosesTokenizer(tokenizer, None if moses is True else moses)
    return tokenizer
