"""Word-level noise that is new in each epoch, and the same after a restart."""

from __future__ import annotations

import numpy as np

from fairseq_ext.core.draws import NOISE_RANGE, threshold_of
from fairseq_ext.core.hashing import token_noise
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.core.rules import count
from fairseq_ext.transforms.field import FieldTransform
from fairseq_ext.transforms.words import Words, word_sizes


class _WordNoise(FieldTransform):
    def __init__(self, p: float, words: Words, field: str, seed: int) -> None:
        super().__init__(field)
        self._threshold = threshold_of(p, "p")
        self.words, self.seed = words, seed

    def _spared(self, tokens: Ragged, rows: np.ndarray, key: int) -> np.ndarray:
        """For packed rows, mark the tokens of the words that stay as they are."""
        protected, begins = self.words.find(tokens)
        if self._threshold == NOISE_RANGE:
            return protected
        noise = token_noise(key, rows, tokens.starts, tokens.lengths)
        spared = noise >= np.uint32(self._threshold)
        if begins is not None:
            spared = spared.take(begins).repeat(word_sizes(begins, len(noise)))
        spared |= protected
        return spared


class WordDropout(_WordNoise):
    """Removes each whole word with probability ``p``.

    Lengths stay exact, so planning an epoch reads the tokens of the rows in it.
    """

    has_random_lengths = True

    def __init__(
        self, p: float, words: Words, *, field: str = "source", seed: int = 1
    ) -> None:
        super().__init__(p, words, field, seed)

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        tokens = tokens.packed()
        return tokens.keep(self._spared(tokens, rows, key))


class WordMask(_WordNoise):
    """With probability ``p``, replaces every piece of a word by the id ``token``."""

    changes_lengths = False

    def __init__(
        self,
        p: float,
        words: Words,
        token: int,
        *,
        field: str = "source",
        seed: int = 1,
    ) -> None:
        super().__init__(p, words, field, seed)
        self.token = count(token, "a token id", least=0)

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        tokens = tokens.holding(self.token)
        mask = tokens.data.dtype.type(self.token)
        spared = self._spared(tokens, rows, key)
        return Ragged(np.where(spared, tokens.data, mask), tokens.lengths)


class WordShuffle(FieldTransform):
    """Moves whole words by at most ``max_distance`` places, and never past a tag."""

    changes_lengths = False

    def __init__(
        self, max_distance: int, words: Words, *, field: str = "source", seed: int = 1
    ) -> None:
        super().__init__(field)
        self.max_distance = min(count(max_distance, "max_distance", least=0), 1 << 16)
        self.words, self.seed = words, seed

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        tokens = tokens.packed()
        protected, begins = self.words.find(tokens)
        if begins is None:
            begins = np.arange(len(protected))
        # Words are sorted by their place plus a jitter below `reach`, so none moves
        # that far. The places have a gap of `reach` at each row's start and around
        # each protected token, so no word crosses one.
        reach = self.max_distance + 1
        fence = protected.copy()
        fence[1:] |= protected[:-1]
        fence[tokens.starts[tokens.lengths > 0]] = True
        places = offsets_of(np.where(fence[begins], reach, 1))[1:]
        noise = token_noise(key, rows, tokens.starts, tokens.lengths)[begins]
        order = ((places << 16) + (noise >> 16).astype(np.int64) * reach).argsort(
            kind="stable"
        )
        sizes = word_sizes(begins, len(protected))
        return Ragged(tokens.data[ranges(begins[order], sizes[order])], tokens.lengths)
