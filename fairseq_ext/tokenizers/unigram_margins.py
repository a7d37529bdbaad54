"""How clearly a unigram model prefers one segmentation of a word.

SentencePiece adds up scores in float32 from the start of the line. Where two
segmentations of a word score nearly the same, as "rr r" and "r rr" do, rounding decides
between them, and the rounding depends on the words before it.

This module finds each word's two best scores in float64. A sum below C is rounded by at
most C / 2**24 at each piece, and a word has no more pieces than characters. So if the
best score leads by over twice that for each character, it wins in any line whose words
cost less than C together.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fairseq_ext.core.ragged import Ragged, offsets_of

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Twice the bound above.
_ERROR = 2.0**-22
_MAX_CHARACTERS = 48
# An unknown character scores this much less than the rarest piece.
_UNKNOWN_PENALTY = 10


class UnigramMargins:
    """A model's pieces and scores, in a hash table that NumPy can search."""

    def __init__(self, pieces: Sequence[str], scores: Sequence[float]) -> None:
        self._letters = letters = _code_points(pieces)
        self._longest = int(letters.lengths.max())
        keys = np.zeros(len(pieces), np.uint64)
        for at in range(self._longest):
            live = np.flatnonzero(letters.lengths > at)
            keys[live] = _extended(keys[live], letters.data[letters.starts[live] + at])
        order = keys.argsort()
        # User-defined, byte and control pieces have the score 0, and the library
        # counts them otherwise. NaN spreads to every word in which they occur.
        known = np.array(scores)[order]
        self._keys = np.append(keys[order], np.uint64(2**64 - 1))
        self._scores = np.append(np.where(known < 0, known, np.nan), np.nan)
        # A character that is in no piece adds the same score to every segmentation.
        # That fails if a character has no piece of its own, but is within others.
        own = letters.take(np.flatnonzero(letters.lengths == 1)).flat()
        used = letters.take(np.flatnonzero(np.array(scores) < 0)).flat()
        is_same = np.isin(used, own).all()
        self._unknown = min(scores) - _UNKNOWN_PENALTY if is_same else np.nan
        # For each value of a key's top bits, the first key that has them, or else -1.
        bits = len(pieces).bit_length() + 3
        self._shift = np.uint64(64 - bits)
        tops, first = np.unique(keys[order] >> self._shift, return_index=True)
        self._first = np.full(1 << bits, -1, np.int32)
        self._first[tops] = first

    def measure(
        self, rows: Ragged, others: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ``cost`` and ``slack`` of words, given as in ``WordTokens``."""
        letters = Ragged.concatenate([self._letters, _code_points(others)])
        spelt = letters.take(rows.flat())
        bounds = offsets_of(spelt.lengths)[offsets_of(rows.lengths)]
        words = Ragged(spelt.flat(), np.diff(bounds))
        cost, slack = np.zeros(len(rows)), np.where(words.lengths, 0, np.inf)
        chosen = np.flatnonzero((words.lengths > 0) & (words.lengths < _MAX_CHARACTERS))
        chosen = chosen[np.argsort(-words.lengths[chosen], kind="stable")]
        best, second = self._two_best(words.take(chosen))
        is_known = np.isfinite(best)
        chosen, best, second = chosen[is_known], best[is_known], second[is_known]
        cost[chosen] = -best
        slack[chosen] = (best - second) / (words.lengths[chosen] * _ERROR)
        return cost, slack

    def _two_best(self, words: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """Run Viterbi on all words at once, a character at a time; longest first."""
        width, count = int(words.lengths.max(initial=0)), len(words)
        # Row i: the scores of each word's first i characters.
        best, second = np.empty((2, width + 1, count))
        best[0], second[0] = 0, -np.inf
        # Row i: the key of the characters from i to the current one.
        keys = np.zeros((width, count), np.uint64)
        for end in range(1, width + 1):
            live = np.count_nonzero(words.lengths >= end)
            starts = np.s_[max(end - self._longest, 0) : end, :live]
            letters = words.data[words.starts[:live] + end - 1]
            keys[starts] = last = _extended(keys[starts], letters)
            scores = self._look_up(last)
            scores[-1, np.isneginf(scores[-1])] = self._unknown
            ways = best[starts] + scores
            best[end, :live] = top = ways.max(0)
            is_top = ways == top
            np.add(second[starts], scores, out=ways, where=is_top)
            is_tied = is_top.sum(0, np.uint8) > 1
            second[end, :live] = np.where(is_tied, top, ways.max(0))
        ends = words.lengths, np.arange(count)
        return best[ends], second[ends]

    def _look_up(self, keys: np.ndarray) -> np.ndarray:
        """Return the score for each key, or minus infinity if no piece has it."""
        scores = np.full(keys.size, -np.inf)
        slots = self._first.take((keys.ravel() >> self._shift).view(np.int64))
        places = np.flatnonzero(slots >= 0)
        slots, wanted = slots.take(places), keys.take(places)
        while len(places):
            found = self._keys.take(slots)
            scores[places] = np.where(
                found == wanted, self._scores.take(slots), -np.inf
            )
            later = np.flatnonzero(found < wanted)
            places, slots, wanted = places[later], slots[later] + 1, wanted[later]
        return scores.reshape(keys.shape)


def _extended(keys: np.ndarray, letters: np.ndarray) -> np.ndarray:
    """Return the keys of texts that are one character longer."""
    return (keys + (letters + np.uint64(1))) * _MULTIPLIER


def _code_points(texts: Sequence[str]) -> Ragged:
    letters = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
    return Ragged(letters, np.fromiter(map(len, texts), np.int64, len(texts)))
