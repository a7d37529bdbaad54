"""The description of a tokenizer, and the tokenizer that is built from it."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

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

_SIDES = ("source", "target")
#: The kinds that a mapping names by a key, as in ``{bpe: codes}``.
_KEYED_KINDS = ("sentencepiece", "bpe", "gpt2", "delimiter", "python")
#: For each kind, how to build it from its argument.
_BUILDERS: dict[str, Callable[..., Tokenizer]] = {
    "space": lambda _: SpaceTokenizer(),
    "sentencepiece": SentencePieceTokenizer,
    "json": HuggingFaceTokenizer,
    "bpe": CodesTokenizer,
    "gpt2": Gpt2Tokenizer,
    "delimiter": DelimiterTokenizer,
    "python": FunctionTokenizer,
    "object": ForeignTokenizer,
    "built": lambda tokenizer: tokenizer,
}


class Moses(NamedTuple):
    """The options of :class:`~.composed.MosesTokenizer`."""

    language: str | None = None
    escape: bool = True
    split_dashes: bool = True


@dataclass(frozen=True)
class TokenizerSpec:
    """What a value of ``tokenizer`` says. Making one reads no file.

    Two spellings of one tokenizer, such as ``spm.model`` and
    ``{sentencepiece: spm.model}``, give equal specs.

    Attributes:
        kind: A key of ``_BUILDERS``, or ``sided``.
        argument: The kind's path, paths, delimiter or function. For ``sided``, the
            specs of the source and the target.
        keep_unk: For SentencePiece, whether a literal ``<unk>`` stays whole.
        moses: If given, Moses splits the words first.
    """

    kind: str = "space"
    argument: Any = None
    keep_unk: bool = True
    moses: Moses | None = None

    @classmethod
    def of(cls, value: object) -> TokenizerSpec:
        """Read any value that :func:`make_tokenizer` takes."""
        if isinstance(value, TokenizerSpec):
            return value
        if value is None or value == "space":
            return cls()
        if isinstance(value, Tokenizer):
            return cls("built", value)
        if isinstance(value, (str, os.PathLike)):
            is_json = os.fspath(value).lower().endswith(".json")
            return cls("json" if is_json else "sentencepiece", value)
        if callable(getattr(value, "split", None)) and not isinstance(value, bytes):
            return cls("object", value)
        if callable(value):
            return cls("python", value)
        if isinstance(value, Mapping):
            return cls._of_mapping(value)
        raise TypeError(
            "tokenizer must be 'space', the path of a SentencePiece model or of a "
            "tokenizer.json, a mapping such as {'bpe': 'codes'}, a function or an "
            f"object with split(lines), not {reprlib.repr(value)}"
        )

    @classmethod
    def _of_mapping(cls, options: Mapping[str, Any]) -> TokenizerSpec:
        if fault := fault_in(options):
            raise ValueError(f"{fault}, but is {reprlib.repr(options)}")
        if "source" in options:
            return cls("sided", tuple(cls.of(options[side]) for side in _SIDES))
        kind = next((key for key in options if key in _KEYED_KINDS), "space")
        argument = options.get(kind)
        return cls(
            kind,
            tuple(argument) if isinstance(argument, list) else argument,
            options.get("keep_unk", True),
            _moses_options(options.get("moses", False)),
        )

    @property
    def is_space(self) -> bool:
        """Whether it only splits on white space."""
        return self == TokenizerSpec()

    @property
    def is_sided(self) -> bool:
        return self.kind == "sided"

    def side(self, field: str) -> TokenizerSpec:
        """Return the spec for one field. Every field but the target is a source."""
        if not self.is_sided:
            return self
        source, target = self.argument
        return TokenizerSpec.of(target if field == "target" else source)

    @property
    def paths(self) -> list[Path]:
        """The files and folders that it names."""
        if self.is_sided:
            return [path for side in self.argument for path in side.paths]
        if self.kind not in ("sentencepiece", "json", "bpe", "gpt2"):
            return []
        is_several = isinstance(self.argument, tuple)
        return list(map(Path, self.argument if is_several else [self.argument]))

    @property
    def sentencepiece_model(self) -> Path | None:
        """The SentencePiece model that gets the raw text, if one does."""
        gets_raw_text = self.kind == "sentencepiece" and self.moses is None
        return Path(self.argument) if gets_raw_text else None

    def with_model(self, path: Path) -> TokenizerSpec:
        """Return the same options with another model's file."""
        return replace(self, argument=path)

    def without_moses(self) -> TokenizerSpec:
        if self.is_sided:
            sides = tuple(side.without_moses() for side in self.argument)
            return replace(self, argument=sides)
        return replace(self, moses=None)

    def build(self, resolve: Callable[[Any], Any] | None = None) -> Tokenizer:
        """Read its files, and return the tokenizer.

        Args:
            resolve: Imports a ``python`` function that a recipe has only named.
        """
        if self.is_sided:
            return SidedTokenizer(*(side.build(resolve) for side in self.argument))
        argument = self.argument
        if self.kind == "python" and resolve and not callable(argument):
            argument = resolve(argument)
        options = {"keep_unk": self.keep_unk} if self.kind == "sentencepiece" else {}
        tokenizer = _BUILDERS[self.kind](argument, **options)
        return MosesTokenizer(tokenizer, *self.moses) if self.moses else tokenizer


def _moses_options(value: bool | str | Mapping[str, Any]) -> Moses | None:
    if isinstance(value, Mapping):
        return Moses(**value)
    if not value:
        return None
    return Moses(value if isinstance(value, str) else None)


def fault_in(keys: Collection[str]) -> str | None:
    """Return what is wrong with the keys of a tokenizer's mapping, if anything."""
    keys = set(keys)
    if keys & set(_SIDES):
        if keys == set(_SIDES):
            return None
        return (
            "a `tokenizer` for each side takes `source` and `target`, and no other key"
        )
    if "keep_unk" in keys and "sentencepiece" not in keys:
        return "`keep_unk` goes with `sentencepiece`"
    kinds = keys - {"moses", "keep_unk"}
    if keys and len(kinds) < 2 and kinds <= set(_KEYED_KINDS):
        return None
    return (
        f"`tokenizer` takes one of {', '.join(f'`{kind}`' for kind in _KEYED_KINDS)}, "
        "with or without `moses`; or `source` and `target`"
    )


def make_tokenizer(spec: object = None, *, delimiter: str | None = None) -> Tokenizer:
    """Return the tokenizer that ``spec`` stands for.

    Args:
        spec: None or ``"space"``; the path of a SentencePiece model or of a
            ``tokenizer.json``; a mapping as in a recipe, such as ``{"bpe": "codes"}``;
            a function from a line to its tokens; or an object with ``split(lines)``
            and ``key``, as :class:`Tokenizer` has.
        delimiter: Split on this string. Not together with ``spec``.
    """
    if delimiter is None:
        return TokenizerSpec.of(spec).build()
    if spec is not None:
        raise ValueError("give a tokenizer or a delimiter, not both")
    return DelimiterTokenizer(delimiter)
