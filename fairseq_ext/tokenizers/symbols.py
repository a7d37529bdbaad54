"""Looking tokens up in a fairseq dictionary, an array at a time."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fairseq.data import Dictionary

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.tokenizers.base import Tokenizer


class Symbols:
    """Lookup tables and cache keys for a dictionary, which many corpora can share.

    Make a new one if the dictionary changes.
    """

    def __init__(self, dictionary: Dictionary | PathLike) -> None:
        if isinstance(dictionary, (str, os.PathLike)):
            dictionary = load_dictionary(dictionary)
        self.dictionary: Dictionary = dictionary
        self._keys: dict[str, str] = {}
        self._pieces: dict[Tokenizer, np.ndarray] = {}
        self._checked: set[str | None] = set()

    def check(self, tokenizer: Tokenizer) -> None:
        """Raise if the dictionary would take the tokenizer's tokens for other text."""
        if tokenizer.key is None or tokenizer.key not in self._checked:
            tokenizer.check_dictionary(self.dictionary.symbols)
            self._checked.add(tokenizer.key)

    def key(self, code: object, options: object) -> str:
        """Return a cache key for the dictionary and two values that JSON can hold."""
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
            # Arrow hashes the whole dictionary in each call, so that needs many tokens.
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
