"""From a block of lines to rows of token ids."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.readers.dictionary import load_dictionary
from fairseq_ext.readers.fingerprint import digest, function_key
from fairseq_ext.readers.subwords import Sampling, SubwordSampler
from fairseq_ext.readers.tokenizers import Tokenizer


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
        if isinstance(dictionary, (str, os.PathLike)):
            dictionary = load_dictionary(dictionary)
        self._dictionary, self._tokenizer = dictionary, tokenizer
        self._shape, self._transforms = shape or RowShape(), tuple(transforms)
        self._sampling = sampling
        self._sampler = sampling and SubwordSampler(tokenizer, sampling)
        self.vocabulary_size = len(dictionary)
        self.variants = sampling.variants if sampling else 1
        self.holds_gil = tokenizer.holds_gil or bool(self._transforms)
        indices = dictionary.indices
        self._symbols = pa.array(list(indices), pa.large_string())
        # The last slot is for tokens that the dictionary lacks.
        self._ids = np.array([*indices.values(), dictionary.unk()], np.int32)

    def key(self) -> str | None:
        """Return a text that changes whenever the ids would, if there is one."""
        code = [self._tokenizer.key, *map(function_key, self._transforms)]
        if None in code:
            return None
        words = self._dictionary
        special = words.bos(), words.pad(), words.eos(), words.unk(), len(words)
        options = [dataclasses.astuple(o) for o in (self._shape, self._sampling) if o]
        return digest(code, words.indices, special, options)

    def encode(self, lines: pa.Array, first_row: int) -> Encoded:
        """Encode an Arrow array of strings, whose first is row ``first_row``."""
        if self._transforms:
            texts = [self._transform(line) for line in lines.to_pylist()]
            lines = pa.array(texts, pa.large_string())
        if self._sampler:
            samples = self._sampler.variants(lines.to_pylist(), first_row)
            variants = [self._look_up(rows) for rows in samples]
        else:
            variants = [self._look_up(self._tokenizer.split_array(lines))]
        longest = np.max([rows.lengths for rows in variants], axis=0)
        overlong = first_row + np.flatnonzero(longest > self._room)
        return Encoded([self._finish(rows) for rows in variants], overlong)

    @property
    def _room(self) -> int:
        shape = self._shape
        return (shape.max_length or 2**62) - shape.bos - shape.eos

    def _transform(self, line: str) -> str:
        for transform in self._transforms:
            line = transform(line)
            if not isinstance(line, str):
                raise TypeError(f"a transform must return a string, not {line!r:.80}")
        return line

    def _look_up(self, rows: pa.Array) -> Ragged:
        tokens = rows.flatten()
        slots = pc.index_in(tokens, value_set=self._symbols)
        ids = self._ids.take(slots.fill_null(len(self._symbols)).to_numpy())
        offsets = rows.offsets.to_numpy().astype(np.int64)
        offsets -= offsets[0]
        empty = np.flatnonzero(pc.binary_length(tokens).to_numpy() == 0)
        lengths = np.diff(offsets - empty.searchsorted(offsets))
        return Ragged(np.delete(ids, empty), lengths)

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
