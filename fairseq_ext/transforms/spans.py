"""Text infilling, the noise that BART and mBART were trained with."""

from __future__ import annotations

import math

import numpy as np

from fairseq_ext.core.draws import (
    NOISE_RANGE,
    bounds_of,
    row_noise,
    run_noise,
    running_sums,
    shuffled_runs,
    threshold_of,
    weighted,
)
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.core.rules import count, exact
from fairseq_ext.transforms.field import FieldTransform
from fairseq_ext.transforms.words import Words, word_sizes

MAX_SPAN_LENGTH = 1000


class SpanMask(FieldTransform):
    """Replaces spans of whole words, a share ``p`` of a row's, by one ``token`` each.

    The lengths of spans follow a Poisson distribution of mean ``length``, without its
    zeros, so a row never grows. The last span that is drawn is shortened to meet the
    share. Spans do not touch, and tags and special symbols stay.

    Lengths stay exact, so planning an epoch reads the tokens of the rows in it.
    """

    has_random_lengths = True

    def __init__(
        self,
        p: float,
        words: Words,
        token: int,
        *,
        length: float = 3.5,
        field: str = "source",
        seed: int = 1,
    ) -> None:
        super().__init__(field)
        if exact(length, "length", positive=True) > MAX_SPAN_LENGTH:
            raise ValueError(f"length must be at most {MAX_SPAN_LENGTH}, not {length}")
        self._threshold = threshold_of(p, "p")
        self._length_bounds = poisson_bounds(float(length))
        self.token = count(token, "a token id", least=0)
        self.words, self.seed = words, seed

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        tokens = tokens.holding(self.token)
        protected, begins = self.words.find(tokens)
        if begins is None:
            begins = np.arange(len(protected))
        is_word = ~protected[begins]
        bounds = begins[is_word].searchsorted(offsets_of(tokens.lengths))
        is_gone = np.zeros(len(begins), bool)
        is_gone[is_word] = self._masked_words(np.diff(bounds), rows, key)
        is_gone = is_gone.repeat(word_sizes(begins, len(protected)))
        # Of each run of masked tokens, the first stays, and becomes the mask.
        continues_run = is_gone & np.roll(is_gone, 1)
        continues_run[tokens.starts[tokens.lengths > 0]] = False
        masked = np.where(is_gone, tokens.data.dtype.type(self.token), tokens.data)
        return Ragged(masked, tokens.lengths).keep(~continues_run)

    def _masked_words(
        self, words: np.ndarray, rows: np.ndarray, key: int
    ) -> np.ndarray:
        """Mark the masked words of all rows, given how many words each row has."""
        # Rounding at random keeps the share exact on average, in short rows too.
        gone = (words * self._threshold + row_noise(key, rows)) // NOISE_RANGE
        # A span lies in a gap: before a word that stays, or at the end of the row.
        gaps = words - gone + 1
        lengths = span_lengths(
            key_of(key, "lengths"), rows, gaps, gone, self._length_bounds
        )
        # Deal the spans to their row's gaps in a random order.
        lengths = lengths[shuffled_runs(key_of(key, "places"), rows, gaps)]
        owners = np.arange(len(rows)).repeat(gaps)
        # Each gap but a row's last is followed by one word that stays.
        firsts = offsets_of(lengths + 1)[:-1] - owners
        is_masked = np.zeros(words.sum(), bool)
        is_masked[ranges(firsts, lengths)] = True
        return is_masked


def span_lengths(
    key: int, rows: np.ndarray, most: np.ndarray, words: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Return ``most`` lengths for each row, which add up to its number of ``words``.

    Spans are drawn until there are enough words, and the lengths after that are 0. The
    row's last span takes any words that are still missing.
    """
    drawn = 1 + weighted(run_noise(key, rows, most), bounds)
    drawn[most.cumsum()[most > 0] - 1] = words[most > 0]
    before = running_sums(drawn, most) - drawn
    return np.clip(words.repeat(most) - before, 0, drawn)


def poisson_bounds(mean: float) -> np.ndarray:
    """Return the noise below which a span has at most 1, 2, 3 and so on words."""
    sizes = range(1, int(mean + 10 * math.sqrt(mean)) + 10)
    logs = [size * math.log(mean) - mean - math.lgamma(size + 1) for size in sizes]
    return bounds_of([math.exp(log) for log in logs])
