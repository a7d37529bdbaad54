"""Turning raw text into a model's tokens and back, as in its training."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from functools import cached_property

from fairseq.data import Dictionary

from fairseq_ext.augment import CHANGES
from fairseq_ext.augment.every_row import EveryRow
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.tasks.checkpoint import stored_text
from fairseq_ext.tasks.checkpoint.input_tokenizer import (
    InputTokenizer,
    Pipeline,
    Tags,
    bracketed,
)
from fairseq_ext.tasks.checkpoint.trained_input import TrainedInput, Way, narrowed
from fairseq_ext.tasks.checkpoint.trust import Functions
from fairseq_ext.tokenizers import Tokenizer, TokenizerSpec
from fairseq_ext.tokenizers.composed import SidedTokenizer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TextCodec:
    """Stands in for fairseq's ``--bpe``, whose tokens are separated by spaces.

    Tokenizers are built on first use, so a model loads even where one cannot be.

    Attributes:
        wanted: The user's recipe, which chooses where the trained corpora differ.
        dictionary: The source's.
    """

    trained: TrainedInput
    wanted: TrainedInput
    functions: Functions
    dictionary: Dictionary | None
    pair: Pair | None
    uses_moses: bool = True
    #: The codecs made from this one share these, so each tokenizer is read once.
    _built: dict[TokenizerSpec, Tokenizer] = dataclasses.field(default_factory=dict)
    _variants: dict[object, TextCodec] = dataclasses.field(default_factory=dict)

    def for_pair(self, pair: Pair | None) -> TextCodec:
        """Return the codec for another direction."""
        return self._variant(pair, self.uses_moses)

    def without_moses(self) -> TextCodec:
        """Return the codec for a run whose flags split and join words."""
        return self._variant(self.pair, False)

    def _variant(self, pair: Pair | None, uses_moses: bool) -> TextCodec:
        if (pair, uses_moses) not in self._variants:
            codec = dataclasses.replace(self, pair=pair, uses_moses=uses_moses)
            self._variants[pair, uses_moses] = codec
        return self._variants[pair, uses_moses]

    def ways(self, field: str) -> list[Way]:
        ways = self.trained.ways(self.pair, field)
        if len(ways) > 1:
            return narrowed(ways, self.wanted.ways(self.pair, field))
        return ways

    @property
    def has_moses(self) -> bool:
        return any(w.spec.moses for f in ("source", "target") for w in self.ways(f))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A tokenizer of each side, without ``preprocess`` or tags."""
        source, target = (
            self._tokenizer(self.ways(field)[0], field)
            for field in ("source", "target")
        )
        return SidedTokenizer(source, target)

    def input(self, *, preprocess: bool = True, frames: bool = False) -> Tokenizer:
        """Return the tokenizer for a corpus of raw text.

        Args:
            frames: Whether to add the tags that maps added in training.
        """
        source = self._side("source", preprocess, frames)
        return SidedTokenizer(source, self._side("target", preprocess))

    def _side(
        self, field: str, preprocess: bool, frames: bool = False
    ) -> InputTokenizer:
        pipelines = [
            Pipeline(
                self._tokenizer(way, field),
                self._steps(way, field) if preprocess else [],
                way.setting.is_exact,
            )
            for way in self.ways(field)
        ]
        return InputTokenizer(
            pipelines,
            self._tags(pipelines[0].tokenizer) if field == "source" else Tags(),
            self.trained.frames(self.pair) if frames else (),
        )

    def _steps(self, way: Way, field: str) -> list[Callable[[str], str]]:
        """Return the functions of ``preprocess``. Built-in changes need no trust."""
        language = self.pair[field == "target"] if self.pair else way.setting.language
        return [
            EveryRow(CHANGES[step], language)
            if isinstance(step, str)
            else self.functions.find(step)
            for step in way.setting.preprocess
        ]

    def _tokenizer(self, way: Way, field: str) -> Tokenizer:
        name = way.spec if self.uses_moses else way.spec.without_moses()
        if name not in self._built:
            setting = stored_text.unpack(way.setting.tokenizer, self.functions.find)
            spec = TokenizerSpec.of(setting).side(way.field)
            spec = spec if self.uses_moses else spec.without_moses()
            self._built[name] = spec.build()
        return self._built[name].side(field, self.pair and self.pair[field == "target"])

    def _tags(self, tokenizer: Tokenizer) -> Tags:
        words = self.dictionary
        if words is None:
            return Tags()
        named = [tag for tag in self.trained.tags if tag in words]
        # Language tags, a released model's, and those of a card that lists none.
        others = set(bracketed(words.symbols[words.nspecial :]))
        others = others and others.difference(tokenizer.symbols())
        return Tags(frozenset({*named, *others}), frozenset(bracketed(named)))

    @cached_property
    def source(self) -> InputTokenizer:
        source = self._side("source", preprocess=True)
        if self.dictionary is not None:
            source.check_dictionary(self.dictionary.symbols)
        return source

    @cached_property
    def _target(self) -> InputTokenizer:
        return self._side("target", preprocess=False)

    def encode(self, line: str) -> str:
        [tokens] = self.source.split_exactly([line])
        return " ".join(map(self._without_spaces, tokens))

    def decode(self, tokens: str) -> str:
        """Return a translation as one line, and a language model's text as it is."""
        join = self._target.join if self.pair else self._target.join_exactly
        return join(tokens.split(" "))

    def _without_spaces(self, token: str) -> str:
        """Return an alias without white space, on which fairseq would split a token."""
        spelling = re.sub(r"\s", lambda space: f"\0{ord(space[0])}\0", token)
        if spelling != token and self.dictionary is not None:
            self.dictionary.indices[spelling] = self.dictionary.index(token)
        return spelling
