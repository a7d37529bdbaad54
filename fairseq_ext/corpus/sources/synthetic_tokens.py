"""Random sentences, for toy tasks and load tests."""

from __future__ import annotations

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.hashing import key_of, scramble, token_noise
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.memory import require_memory
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.corpus.sources.synthetic import Generated
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.samples.rows import Rows

_BYTES_A_TOKEN = 32  # The peak use of memory while a row is being made.
KINDS = ("copy", "reverse", "random")


class SyntheticTokens(Generated):
    """Sentences of ``symbols``; each further field is a copy, reversal or new draw.

    ``length`` is the least and the greatest length, end-of-sentence included.
    """

    own_traits = Traits()

    def __init__(
        self,
        fields: tuple[str, ...],
        symbols: np.ndarray,
        eos: int,
        *,
        kind: str,
        length: tuple[int, int],
        rows: int | None,
        epoch_size: int | None,
        key: int,
    ) -> None:
        super().__init__(rows, epoch_size)
        what = f"a synthetic row of {length[1]:,} tokens"
        require_memory(_BYTES_A_TOKEN * length[1], what, "Lower its `length`")
        self._fields, self._symbols, self._eos = fields, StoredArray(symbols), eos
        self._kind, self._length, self._key = kind, length, key

    def _key_for(self, field: str, use: str) -> int:
        return key_of(self._key, use, field if self._kind == "random" else "")

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        numbers = self._numbers(indices, epoch)
        low, high = self._length
        return {
            field: _below(scramble(numbers, self._key_for(field, "n")), high - low + 1)
            + low
            for field in self._fields
        }

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        numbers, symbols = self._numbers(indices, epoch), self._symbols.array
        rows = Rows({})
        for field, lengths in self.lengths(indices, epoch).items():
            words = lengths - 1
            starts = offsets_of(words)[:-1]
            noise = token_noise(self._key_for(field, "words"), numbers, starts, words)
            if self._kind == "reverse" and field != self._fields[0]:
                ends = (2 * starts + words - 1).repeat(words)
                noise = noise[ends - np.arange(len(noise))]
            tokens = Ragged(symbols.take(_below(noise, len(symbols))), words)
            rows = rows.replace(field, tokens.insert(words, self._eos))
        return rows


def _below(noise: np.ndarray, bound: int) -> np.ndarray:
    """Scale uniform uint32 values to ``range(bound)``."""
    return noise.astype(np.int64) * bound >> 32
