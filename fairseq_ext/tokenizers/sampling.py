"""Subword sampling that gives the same pieces in every process.

SentencePiece's own sampler does not, even when seeded (0.2.3). This one samples
each word from the model's scores: from the lattice of a unigram model, or by
dropping merges of a BPE model.
"""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fairseq_ext.core.hashing import key_of, token_noise
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.tokenizers import (
    UNKNOWN,
    WORD_START,
    SentencePieceTokenizer,
    Tokenizer,
)

MAX_VARIANTS = 64
# Each use of a word picks one of this many samples, so that common words are cheap.
_SAMPLES_PER_WORD = 64
_MAX_WORD_CHARACTERS = 512

Pieces = tuple[str, ...]
Lattice = list[tuple[list[int], list[float]]]


@dataclass(frozen=True)
class Sampling:
    """How to sample.

    Attributes:
        alpha: SentencePiece's ``alpha``: for a unigram model the exponent on
            probabilities (lower is more varied), for BPE the chance to drop a merge.
        variants: How many segmentations of each row are kept.
        seed: Chooses the segmentations.
    """

    alpha: float = 0.1
    variants: int = 4
    seed: int = 1

    @classmethod
    def from_options(cls, options: Mapping[str, Any], seed: int) -> Sampling:
        if not isinstance(options, Mapping) or set(options) - {"alpha", "variants"}:
            raise ValueError(
                f"sampling takes the keys alpha and variants, but is {options!r}"
            )
        sampling = cls(**options, seed=int(seed))
        alpha, variants = sampling.alpha, sampling.variants
        if not isinstance(alpha, (int, float)) or not 0 <= alpha <= 1:
            raise ValueError(f"sampling: alpha must be from 0 to 1, not {alpha!r}")
        if not isinstance(variants, int) or not 1 <= variants <= MAX_VARIANTS:
            raise ValueError(
                f"sampling: variants must be from 1 to {MAX_VARIANTS}, not {variants!r}"
            )
        return sampling


class SubwordSampler:
    """Samples segmentations, as a function of the seed, the variant and the row."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling) -> None:
        if not isinstance(tokenizer, SentencePieceTokenizer):
            raise ValueError(
                "sampling needs a SentencePiece tokenizer. Give the path of a model "
                "as the tokenizer, or leave sampling out"
            )
        self._tokenizer, self._sampling = tokenizer, sampling

    @functools.cached_property
    def _is_unigram(self) -> bool:
        # The library does not expose the type, but only unigram has n-best lists.
        try:
            return bool(self._tokenizer.processor.nbest_encode_as_pieces("a", 2))
        except (RuntimeError, ValueError):
            return False

    @functools.cached_property
    def _scores(self) -> dict[str, float]:
        model = self._tokenizer.processor
        special = model.is_control, model.is_unknown, model.is_unused, model.is_byte
        scores = {
            model.id_to_piece(i): model.get_score(i)
            for i in range(model.get_piece_size())
            if not any(test(i) for test in special)
        }
        if self._is_unigram:  # User-defined symbols score 0, and must stay whole.
            return {piece: score for piece, score in scores.items() if score}
        return scores

    def sample(
        self, lines: list[list[str]], numbers: np.ndarray, variants: Iterable[int]
    ) -> Iterator[pa.Array]:
        """Yield the pieces of all lines as an Arrow list array, for each variant.

        ``lines`` holds each line's usual pieces, and ``numbers`` its row number, on
        which its samples depend.
        """
        rows = [_words(pieces) for pieces in lines]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        bounds = offsets_of(lengths)
        known: dict[Pieces, int] = {}
        uses = [known.setdefault(word, len(known)) for row in rows for word in row]
        noise = [
            token_noise(
                key_of("subwords", self._sampling.seed, variant),
                numbers,
                bounds[:-1],
                lengths,
            )
            for variant in variants
        ]
        draws = np.stack(noise) // (2**32 // _SAMPLES_PER_WORD)
        choices = np.array(uses, np.int64) * _SAMPLES_PER_WORD + draws
        needed, positions = np.unique(choices.ravel(), return_inverse=True)
        samples = self._samples(list(known), needed.tolist())
        for picks in positions.reshape(choices.shape):
            words = samples.take(picks)
            offsets = np.asarray(words.offsets)[bounds]
            yield pa.LargeListArray.from_arrays(offsets, words.values)

    def _samples(self, words: list[Pieces], choices: list[int]) -> pa.Array:
        """Return the sample for each of the sorted (word, draw) numbers."""
        samples: list[Pieces] = []
        for word, group in itertools.groupby(choices, lambda c: c // _SAMPLES_PER_WORD):
            sample = self._sampler_of(words[word])
            name = f"{self._sampling.seed} {''.join(words[word])}"
            samples += (
                sample(_uniform(f"{name} {c % _SAMPLES_PER_WORD}")) for c in group
            )
        return pa.array(samples, pa.large_list(pa.large_string()))

    def _sampler_of(self, best: Pieces) -> Callable[[Iterator[float]], Pieces]:
        word = "".join(best)
        if len(word) <= _MAX_WORD_CHARACTERS and all(p in self._scores for p in best):
            if self._is_unigram:
                return functools.partial(_walk, word, self._build_lattice(word))
            # Merges do not lead to user-defined symbols, which must stay whole.
            if self._merge(word, itertools.repeat(1.0)) == best:
                return functools.partial(self._merge, word)
        return lambda uniform: best

    def _build_lattice(self, word: str) -> Lattice:
        """For each end, the starts of the last piece and their cumulative weights."""
        scores, alpha = self._scores, self._sampling.alpha
        totals = {0: 0.0}
        lattice: Lattice = [([], [])]
        for end in range(1, len(word) + 1):
            starts = [start for start in totals if word[start:end] in scores]
            logs = [totals[start] + alpha * scores[word[start:end]] for start in starts]
            top = max(logs, default=0.0)
            weights = list(itertools.accumulate(math.exp(log - top) for log in logs))
            if starts:
                totals[end] = top + math.log(weights[-1])
            lattice.append((starts, weights))
        return lattice

    def _merge(self, word: str, uniform: Iterator[float]) -> Pieces:
        """Merge the best pair until none is left. A dropped pair is not tried again."""
        scores, pieces = self._scores, list(word)

        def score_at(at: int) -> float:
            return scores.get(pieces[at] + pieces[at + 1], -math.inf)

        pairs = [score_at(at) for at in range(len(pieces) - 1)]
        while (top := max(pairs, default=-math.inf)) > -math.inf:
            at = pairs.index(top)
            if next(uniform) < self._sampling.alpha:
                pairs[at] = -math.inf
                continue
            pieces[at] += pieces.pop(at + 1)
            del pairs[at]
            for neighbour in range(max(at - 1, 0), min(at + 1, len(pairs))):
                pairs[neighbour] = score_at(neighbour)
        return tuple(pieces)


def _walk(word: str, lattice: Lattice, uniform: Iterator[float]) -> Pieces:
    """Sample a path through the lattice, from the end of the word to its start."""
    end, pieces = len(word), []
    while end:
        starts, weights = lattice[end]
        start = starts[0]
        if len(starts) > 1:
            start = starts[bisect.bisect_left(weights, next(uniform) * weights[-1])]
        pieces.append(word[start:end])
        end = start
    return tuple(reversed(pieces))


def _words(pieces: list[str]) -> list[Pieces]:
    """Group a line's pieces by word."""
    starts = [
        at
        for at, piece in enumerate(pieces)
        if not at or piece[0] == WORD_START or piece == UNKNOWN
    ]
    return [tuple(pieces[a:b]) for a, b in itertools.pairwise([*starts, len(pieces)])]


def _uniform(seed: str) -> Iterator[float]:
    """Yield endless random numbers from 0 to 1. Seeding is cheap, unlike NumPy's."""
    state = seed.encode()
    while True:
        state = hashlib.blake2b(state).digest()
        for value in struct.unpack("<16I", state):
            yield value / 2**32
