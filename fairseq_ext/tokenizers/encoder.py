"""From a block of lines to rows of token ids."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.cache.fingerprint import digest, function_key
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.tokenizers import Tokenizer
from fairseq_ext.tokenizers.base import CutWords
from fairseq_ext.tokenizers.sampling import Sampling, SubwordSampler
from fairseq_ext.tokenizers.word_memo import WordMemo


@dataclass(frozen=True)
class RowShape:
    """What is done to a row's tokens. Lengths include ``bos`` and ``eos``."""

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


class Encoded(NamedTuple):
    """A block's rows in each variant, and those longer than the limit in any."""

    variants: list[Ragged]
    overlong: np.ndarray


class Symbols:
    """A dictionary as it is now, so that many corpora share the work of reading it."""

    def __init__(self, dictionary: Any) -> None:
        if isinstance(dictionary, (str, os.PathLike)):
            dictionary = load_dictionary(dictionary)
        self.dictionary = dictionary
        self._keys: dict[str, str] = {}
        self._pieces: dict[Tokenizer, np.ndarray] = {}

    def key(self, code: object, options: object) -> str:
        """Return a key for the symbols, and for two values that JSON can hold."""
        name, words = digest(code, options), self.dictionary
        if name not in self._keys:
            special = words.bos(), words.pad(), words.eos(), words.unk(), len(words)
            self._keys[name] = digest(code, words.indices, special, options)
        return self._keys[name]

    @cached_property
    def _table(self) -> tuple[pa.Array, np.ndarray]:
        words = self.dictionary
        # The last slot is for tokens that the dictionary lacks.
        ids = np.array([*words.indices.values(), words.unk()], np.int32)
        return pa.array(list(words.indices), pa.large_string()), ids

    def ids(self, tokens: pa.Array) -> np.ndarray:
        words = self.dictionary
        if len(tokens) > 2 * len(words):
            # Arrow hashes every symbol anew in each call, which pays only here.
            symbols, ids = self._table
            slots = pc.index_in(tokens, value_set=symbols).fill_null(len(symbols))
            return ids.take(slots.to_numpy())
        distinct = tokens.dictionary_encode()
        names = distinct.dictionary.to_numpy(zero_copy_only=False)
        return self._looked_up(names).take(distinct.indices)

    def of_pieces(self, tokenizer: Tokenizer, others: Sequence[str]) -> np.ndarray:
        """Return the id of each of a tokenizer's symbols, and then of ``others``."""
        if tokenizer not in self._pieces:
            self._pieces[tokenizer] = self._looked_up(tokenizer.symbols())
        return np.concatenate([self._pieces[tokenizer], self._looked_up(others)])

    def _looked_up(self, names: Collection[str]) -> np.ndarray:
        words = self.dictionary
        found = map(words.indices.get, names, itertools.repeat(words.unk()))
        return np.fromiter(found, np.int32, len(names))

    def rows(self, rows: pa.Array) -> Ragged:
        """Return the ids of an Arrow list array, in which "" is not a token."""
        tokens = rows.flatten()
        ids = self.ids(tokens)
        offsets = rows.offsets.to_numpy().astype(np.int64)
        offsets -= offsets[0]
        empty = np.flatnonzero(pc.binary_length(tokens).to_numpy() == 0)
        lengths = np.diff(offsets - empty.searchsorted(offsets))
        return Ragged(np.delete(ids, empty), lengths)


class Encoder:
    """Transforms, tokenises and looks up lines, a block at a time."""

    def __init__(
        self,
        dictionary: Any,
        tokenizer: Tokenizer,
        shape: RowShape | None = None,
        *,
        transforms: Sequence[Callable[[str], str]] = (),
        sampling: Sampling | None = None,
    ) -> None:
        is_read = isinstance(dictionary, Symbols)
        self._symbols: Symbols = dictionary if is_read else Symbols(dictionary)
        self._dictionary, self._tokenizer = self._symbols.dictionary, tokenizer
        self._shape, self._transforms = shape or RowShape(), tuple(transforms)
        self._sampling, self._split_lines = sampling, False
        self._sampler = sampling and SubwordSampler(tokenizer, sampling)
        self.vocabulary_size, self.pad = len(self._dictionary), self._dictionary.pad()
        self.samples = sampling is not None
        self.variants = sampling.variants if sampling else 1
        self.holds_gil = tokenizer.holds_gil or bool(self._transforms)

    def by_lines(self) -> Encoder:
        """Return an encoder that ends each line of a row, and leaves out blank ones."""
        other = copy.copy(self)
        other._split_lines = True
        vars(other).pop("key", None)
        other.former_key = None  # That release had no such rows.
        return other

    @cached_property
    def key(self) -> str | None:
        """A text that changes whenever the ids would, if there is one."""
        return self._key(self._tokenizer.key)

    @cached_property
    def former_key(self) -> str | None:
        """The key that release 0.1.0 gave it, if that is another."""
        return self._key(self._tokenizer.former_key)

    def encodes_as_formerly(self, rows: pa.Array) -> bool:
        """Say whether an entry under ``former_key`` has the right ids for the rows."""
        return self._tokenizer.cuts_as_formerly(self._transformed(rows))

    def _key(self, tokenizer: str | None) -> str | None:
        code = [tokenizer, *map(function_key, self._transforms)]
        if None in code:
            return None
        options = [tuple(vars(o).values()) for o in (self._shape, self._sampling) if o]
        return self._symbols.key(code, [*options, *["lines"] * self._split_lines])

    def encode(self, rows: pa.Array, first_row: int) -> Encoded:
        """Encode an Arrow array of strings, whose first is row ``first_row``."""
        lines, bounds = _lines_of(rows) if self._split_lines else (rows, None)
        lines = self._transformed(lines)
        if self._sampler:
            samples = self._sampler.variants(lines.to_pylist(), first_row)
            variants = [self._symbols.rows(pieces) for pieces in samples]
        elif self._memo:
            variants = [self._memo.ids(lines)]
        else:
            variants = [self._symbols.rows(self._tokenizer.split_array(lines))]
        if bounds is not None:
            variants = [self._joined(tokens, bounds) for tokens in variants]
        longest = np.max([tokens.lengths for tokens in variants], axis=0)
        overlong = first_row + np.flatnonzero(longest > self._room)
        return Encoded([self._finish(tokens) for tokens in variants], overlong)

    @cached_property
    def _memo(self) -> WordMemo | None:
        tokenizer, symbols = self._tokenizer, self._symbols
        if (cutter := tokenizer.word_cutter) is None:
            return None

        def cut_words(words: list[str]) -> CutWords:
            pieces, cost, slack, others = cutter(words)
            ids = symbols.of_pieces(tokenizer, others).take(pieces.flat())
            return CutWords(Ragged(ids, pieces.lengths), cost, slack)

        def cut_lines(lines: pa.Array) -> Ragged:
            return symbols.rows(tokenizer.split_array(lines))

        return WordMemo(cut_words, cut_lines)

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
