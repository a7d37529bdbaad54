"""Word-level noise that is new in each epoch, and the same after a restart."""

from __future__ import annotations

import numpy as np

from fairseq_ext.core.hashing import token_noise
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.core.rules import count, exact
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.samples.rows import as_rows, token_column
from fairseq_ext.transforms.field import FieldTransform
from fairseq_ext.transforms.words import Words

_COUNTED_TOKENS = 1 << 17


def _spans(begins: np.ndarray, end: int) -> np.ndarray:
    spans = np.empty_like(begins)
    np.subtract(begins[1:], begins[:-1], out=spans[:-1])
    spans[-1:] = end - begins[-1:]
    return spans


class _WordNoise(FieldTransform):
    def __init__(self, p: float, words: Words, field: str, seed: int) -> None:
        super().__init__(field)
        chance = exact(p, "p")
        if chance > 1:
            raise ValueError(f"p is a probability, from 0 to 1, not {p}")
        self._threshold = int(chance * (1 << 32))
        self.words, self.seed = words, seed

    def _spared(self, tokens: Ragged, rows: np.ndarray, key: int) -> np.ndarray:
        """Mark the tokens, of packed rows, of the words that the noise passes over."""
        protected, begins = self.words.find(tokens)
        if self._threshold >> 32:
            return protected
        noise = token_noise(key, rows, tokens.starts, tokens.lengths)
        spared = noise >= np.uint32(self._threshold)
        if begins is not None:
            spared = spared.take(begins).repeat(_spans(begins, len(noise)))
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

    def lengths(
        self, source: DatasetView, rows: np.ndarray, epoch: int, key: int
    ) -> Lengths:
        lengths = source.lengths(rows, epoch)
        if not len(rows):
            return lengths
        name = self._name_in(lengths)
        pieces = min(len(rows), 1 + int(lengths[name].sum()) // _COUNTED_TOKENS)
        kept = []
        for part in np.array_split(rows, pieces):
            tokens = token_column(as_rows(source.fetch(part, epoch)), self.field)
            kept.append(self.rewrite(tokens, part, key).lengths)
        return {**lengths, name: np.concatenate(kept)}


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
        # Sorting by place plus a jitter below `reach` moves no word that far. Leaps
        # of `reach` keep words on their side of each protected token and row start.
        reach = self.max_distance + 1
        fence = protected.copy()
        fence[1:] |= protected[:-1]
        fence[tokens.starts[tokens.lengths > 0]] = True
        places = offsets_of(np.where(fence[begins], reach, 1))[1:]
        noise = token_noise(key, rows, tokens.starts, tokens.lengths)[begins]
        order = ((places << 16) + (noise >> 16).astype(np.int64) * reach).argsort(
            kind="stable"
        )
        spans = _spans(begins, len(protected))
        return Ragged(tokens.data[ranges(begins[order], spans[order])], tokens.lengths)
