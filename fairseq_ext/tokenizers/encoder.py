"""From a block of lines to rows of token ids."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fairseq.data import Dictionary

from fairseq_ext.cache.fingerprint import function_key
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.formats.texts import Text
from fairseq_ext.tokenizers import Tokenizer
from fairseq_ext.tokenizers.base import WordTokens
from fairseq_ext.tokenizers.sampling import Sampling, SubwordSampler
from fairseq_ext.tokenizers.symbols import Symbols
from fairseq_ext.tokenizers.word_memo import WordMemo


@dataclass(frozen=True)
class RowShape:
    """How rows begin, end and are padded. Lengths include ``bos`` and ``eos``."""

    bos: bool = False
    eos: bool = True
    max_length: int | None = None
    overlong: str = "truncate"
    pad_to_length: int | None = None

    def __post_init__(self) -> None:
        if self.overlong not in ("truncate", "discard"):
            raise ValueError(
                f"overlong must be 'truncate' or 'discard', not {self.overlong!r}"
            )
        least = max(1, self.bos + self.eos)
        for name in ("max_length", "pad_to_length"):
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, (int, np.integer)) or value < least:
                raise ValueError(
                    f"{name} must be an integer of at least {least}, not {value!r}"
                )
            object.__setattr__(self, name, int(value))


class TextKind(Enum):
    """What a row of text is, which decides whether its white space is part of it."""

    #: A line of a file. It is stripped, as fairseq strips it.
    LINE = auto()
    #: A cell of a table. A tokenizer that writes white space is given all of it.
    CELL = auto()
    #: A cell that follows another in its row, as a response follows its prompt.
    LATER_CELL = auto()


class Encoded(NamedTuple):
    """A block's ids in each sampled variant, and the rows over ``max_length``."""

    variants: list[Ragged]
    overlong: np.ndarray


class Encoder:
    """Transforms, tokenises and looks up lines, a block at a time."""

    def __init__(
        self,
        dictionary: Dictionary | PathLike | Symbols,
        tokenizer: Tokenizer,
        shape: RowShape | None = None,
        *,
        transforms: Sequence[Callable[[str], str]] = (),
        sampling: Sampling | None = None,
        kind: TextKind = TextKind.LINE,
    ) -> None:
        symbols = dictionary if isinstance(dictionary, Symbols) else Symbols(dictionary)
        symbols.check(tokenizer)
        self._symbols, self._dictionary = symbols, symbols.dictionary
        self._tokenizer, self._kind = tokenizer, kind
        self._is_exact = kind != TextKind.LINE and tokenizer.writes_white_space
        self._shape, self._transforms = shape or RowShape(), tuple(transforms)
        self._sampling, self._split_lines = sampling, False
        self._sampler = sampling and SubwordSampler(tokenizer, sampling)
        self.vocabulary_size, self.pad = len(self._dictionary), self._dictionary.pad()
        self.samples = sampling is not None
        self.variants = sampling.variants if sampling else 1
        self.holds_gil = tokenizer.holds_gil or bool(self._transforms)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the word memo out of copies and pickles: it is large, and locked."""
        return {name: value for name, value in vars(self).items() if name != "_memo"}

    @property
    def discards(self) -> bool:
        """Whether rows over ``max_length`` are meant to be dropped, not truncated."""
        return self._shape.overlong == "discard" and self._shape.max_length is not None

    def for_text(self, text: Text, has_documents: bool) -> Encoder:
        """Return the encoder for one file.

        In a document, ``</s>`` ends each line, unless the tokenizer writes line breaks.
        """
        if self._is_exact or not (has_documents and text.has_line_breaks):
            return self
        other = copy.copy(self)
        other._split_lines = True
        vars(other).pop("key", None)
        return other

    @cached_property
    def key(self) -> str | None:
        """A cache key that changes whenever the ids would; None if there is none."""
        code = [self._tokenizer.key, *map(function_key, self._transforms)]
        if None in code:
            return None
        sampling = self._sampling and astuple(self._sampling)
        kind = self._kind.name if self._is_exact else None
        options = astuple(self._shape), sampling, self._split_lines, kind
        return self._symbols.key(code, options)

    def encode(self, rows: pa.Array, first_row: int) -> Encoded:
        """Encode a block of a file in every variant. It starts at row ``first_row``."""
        numbers = first_row + np.arange(len(rows))
        variants = self._ids(rows, numbers, range(self.variants), self._memo)
        longest = np.max([tokens.lengths for tokens in variants], axis=0)
        overlong = numbers[longest > self._room]
        return Encoded([self._finish(tokens) for tokens in variants], overlong)

    def tokens(self, rows: pa.Array) -> pa.Array:
        """Return the rows' tokens as text, before they are looked up."""
        return self._tokenizer.split_array(self._transformed(rows))

    def encode_variant(
        self, rows: pa.Array, numbers: np.ndarray, variant: int
    ) -> Ragged:
        """Encode the rows with these numbers in one variant of any sampling."""
        [tokens] = self._ids(rows, numbers, [variant], self._memo)
        return self._finish(tokens)

    def encode_batch(self, rows: list[str]) -> Ragged:
        """Encode a few rows as they are fetched. The word memo would not pay."""
        array = pa.array(rows, pa.large_string())
        [tokens] = self._ids(array, np.arange(len(rows)), [0], memo=None)
        return self._finish(tokens)

    def _ids(
        self,
        rows: pa.Array,
        numbers: np.ndarray,
        variants: Sequence[int],
        memo: WordMemo | None,
    ) -> list[Ragged]:
        """Return the ids of the rows' own tokens, for each variant."""
        lines, bounds = _lines_of(rows) if self._split_lines else (rows, None)
        lines = self._transformed(lines)
        if self._sampler:
            if bounds is not None:  # Each line of a document needs its own number.
                numbers = numbers[0] + np.arange(len(lines))
            samples = self._sampler.sample(self._split(lines), numbers, variants)
            found = [self._symbols.rows(pieces) for pieces in samples]
        elif self._is_exact:
            tokens = pa.array(self._split(lines), pa.large_list(pa.large_string()))
            found = [self._symbols.rows(tokens)]
        elif memo:
            found = [memo.ids(lines)]
        else:
            found = [self._symbols.rows(self._tokenizer.split_array(lines))]
        if bounds is None:
            return found
        return [self._joined(tokens, bounds) for tokens in found]

    def _split(self, lines: pa.Array) -> list[list[str]]:
        if not self._is_exact:
            return self._tokenizer.split(lines.to_pylist())
        continues = self._kind == TextKind.LATER_CELL
        return self._tokenizer.split_exactly(lines.to_pylist(), continues=continues)

    @cached_property
    def _memo(self) -> WordMemo | None:
        tokenizer, symbols = self._tokenizer, self._symbols
        if self._sampler or (by_words := tokenizer.word_tokenizer) is None:
            return None

        def tokenize_words(words: list[str]) -> WordTokens:
            pieces, cost, slack, others = by_words(words)
            ids = symbols.of_pieces(tokenizer, others).take(pieces.flat())
            return WordTokens(Ragged(ids, pieces.lengths), cost, slack)

        def tokenize_lines(lines: pa.Array) -> Ragged:
            return symbols.rows(tokenizer.split_array(lines))

        return WordMemo(tokenize_words, tokenize_lines)

    def _joined(self, lines: Ragged, bounds: np.ndarray) -> Ragged:
        """Return the lines of each row, with end-of-sentence between them."""
        is_filled = lines.lengths > 0
        ended = lines.take(np.flatnonzero(is_filled))
        ended = ended.insert(ended.lengths, self._dictionary.eos())
        offsets = offsets_of(lines.lengths + is_filled)[bounds]
        lengths = np.maximum(np.diff(offsets) - 1, 0)
        return Ragged(ended.data, lengths, offsets[:-1]).packed()

    @property
    def _room(self) -> int:
        """The most tokens that a row may have besides ``bos`` and ``eos``."""
        shape = self._shape
        return (shape.max_length or 2**62) - shape.bos - shape.eos

    def _transformed(self, lines: pa.Array) -> pa.Array:
        if not self._transforms:
            return lines
        return pa.array(map(self._transform, lines.to_pylist()), pa.large_string())

    def _transform(self, line: str) -> str:
        for transform in self._transforms:
            line = transform(line)
            if not isinstance(line, str):
                raise TypeError(f"a transform must return a string, not {line!r:.80}")
        return line

    def _finish(self, rows: Ragged) -> Ragged:
        shape, words = self._shape, self._dictionary
        if shape.max_length and shape.overlong == "truncate":
            kept = np.minimum(rows.lengths, self._room)
            rows = Ragged(rows.data, kept, rows.starts).packed()
        if shape.bos:
            rows = rows.insert(0, words.bos())
        if shape.eos:
            rows = rows.insert(rows.lengths, words.eos())
        if shape.pad_to_length:
            gaps = np.maximum(shape.pad_to_length - rows.lengths, 0)
            ends = offsets_of(rows.lengths)[1:].repeat(gaps)
            rows = Ragged(np.insert(rows.data, ends, words.pad()), rows.lengths + gaps)
        return rows


def _lines_of(rows: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the lines of all rows, and the bounds of each row's lines."""
    lines = pc.split_pattern(rows, "\n")
    return pc.utf8_rtrim(lines.flatten(), "\r"), np.asarray(lines.offsets)
