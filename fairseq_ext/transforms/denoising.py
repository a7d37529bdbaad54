"""The noise of BART and mBART, drawn as by fairseq's ``DenoisingDataset``.

Every row here begins with ``<s>`` and ends with ``</s>`` or a language's tag. Those two
tokens stay as they are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.core import draws
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column
from fairseq_ext.transforms.spans import MAX_SPAN_LENGTH, poisson_bounds, span_lengths
from fairseq_ext.transforms.words import Words, word_edges, word_sizes


@dataclass(frozen=True, kw_only=True)
class Corruption:
    """The flags of fairseq's ``denoising`` that shape its noise."""

    mask: float
    mask_length: str
    poisson_lambda: float
    replace_length: int
    mask_random: float
    insert: float
    rotate: float
    permute_sentences: float

    def __post_init__(self) -> None:
        shares = {
            "--mask": self.mask,
            "--mask-random": self.mask_random,
            "--rotate": self.rotate,
            # On fairseq's main branch, its default is -1.
            "--permute-sentences": max(self.permute_sentences, 0),
        }
        for flag, share in shares.items():
            if not 0 <= share <= 1:
                raise ValueError(f"{flag} is a share, from 0 to 1, not {share}")
        if not 0 <= self.insert < math.inf:
            raise ValueError(f"--insert must be 0 or more, not {self.insert}")
        if self.replace_length not in (-1, 0, 1):
            raise ValueError(
                f"--replace-length must be -1, 0 or 1, not {self.replace_length}"
            )
        if self.mask_length == "subword" and self.replace_length == -1:
            raise ValueError("--mask-length subword needs --replace-length 1 or 0")
        if self.has_spans and not 0 < self.poisson_lambda <= MAX_SPAN_LENGTH:
            raise ValueError(
                f"--poisson-lambda must be above 0 and at most {MAX_SPAN_LENGTH}, not "
                f"{self.poisson_lambda}"
            )

    @property
    def has_spans(self) -> bool:
        return self.mask_length == "span-poisson"

    def longest_masked(self, lengths: np.ndarray) -> np.ndarray:
        """Return the room for rows once they are masked. An empty span adds a mask."""
        if not self.has_spans:
            return lengths
        mean = self.poisson_lambda
        return lengths + _share(lengths, self.mask * math.exp(-mean) / min(mean, 1))

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        """Return the room that batches leave for the sources of these targets."""
        masked = self.longest_masked(lengths)
        return masked + _share(masked, self.insert)


class Corrupt(Transform):
    """Keeps ``source`` as the target, and makes a source with noise.

    Args:
        words: Says what a word is. With None, every token is one.
        full_stop: The token that ends a sentence.
    """

    #: Read by ``resume/versions.py``.
    is_task_noise = True

    def __init__(
        self,
        flags: Corruption,
        dictionary: Dictionary,
        words: Words | None,
        *,
        full_stop: int,
        seed: int,
    ) -> None:
        self._flags, self._words, self._full_stop = flags, words, full_stop
        self._mask, self.seed = dictionary.index("<mask>"), seed
        self._ordinary = range(dictionary.nspecial, len(dictionary))
        self._length_bounds = draws.bounds_of([1])
        #: How many empty spans there are for each of the others.
        self._empty_spans = 0.0
        if flags.has_spans:
            self._length_bounds = poisson_bounds(flags.poisson_lambda)
            chance = math.exp(-flags.poisson_lambda)
            self._empty_spans = chance / -math.expm1(-flags.poisson_lambda)

    def max_lengths(self, lengths: Lengths) -> Lengths:
        targets = lengths["source"]
        return {"source": self._flags.longest(targets), "target": targets}

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        flags = self._flags
        target = token_column(as_rows(samples), "source").holding(self._ordinary[-1])
        source = target
        if flags.permute_sentences > 0:
            source = self._permuted(source, rows, key_of(key, "permute"))
        if flags.mask:
            source = self._masked(source, rows, key_of(key, "mask"))
        if flags.insert:
            added = _share(source.lengths, flags.insert)
            source = self._inserted(source, added, rows, key_of(key, "insert"))
        if flags.rotate:
            source = self._rotated(source, rows, key_of(key, "rotate"))
        return Rows({"id": np.arange(len(rows)), "source": source, "target": target})

    def _permuted(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        """Shuffle a share of each row's sentences among themselves."""
        offsets = offsets_of(tokens.lengths)
        is_stop = tokens.data == self._full_stop
        is_stop[offsets[1:] - 2] = True
        is_stop[offsets[1:] - 1] = is_stop[tokens.starts] = False
        # A row's parts are <s>, its sentences, and whatever follows the last of them.
        # Of several full stops together, the first ends the sentence.
        is_begin = np.zeros_like(is_stop)
        is_begin[2:] = is_stop[1:-1] & ~is_stop[:-2]
        is_begin[tokens.starts] = is_begin[tokens.starts + 1] = True
        begins = np.flatnonzero(is_begin)
        sentences = np.diff(begins.searchsorted(offsets)) - 2
        counts = _share(sentences, self._flags.permute_sentences)
        moved = _inner_places(key, rows, sentences, counts)
        order = np.arange(len(begins))
        order[moved] = moved[draws.shuffled_runs(key_of(key, "order"), rows, counts)]
        places = ranges(begins[order], word_sizes(begins, len(is_begin))[order])
        return Ragged(tokens.data.take(places), tokens.lengths)

    def _masked(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        """Replace spans of words, which may overlap, as ``--replace-length`` says."""
        flags = self._flags
        edges, firsts = word_edges(tokens, self._words)
        words = np.diff(firsts) - 2
        # fairseq rounds this up in 32 bits, where 0.3 of 10 words is still 3.
        gone = np.ceil(words.astype(np.float32) * np.float32(flags.mask)).astype(int)
        drawn = span_lengths(key, rows, gone, gone, self._length_bounds)
        drawn_spans = Ragged(drawn, gone).keep(drawn > 0)
        spans = drawn_spans.lengths
        order = draws.shuffled_runs(key_of(key, "order"), rows, spans)
        begins = _inner_places(key_of(key, "places"), rows, words, spans)
        ends = np.minimum(
            begins + drawn_spans.data[order], firsts[1:].repeat(spans) - 1
        )
        starts = edges[begins]
        sizes = edges[ends] - starts

        noise = draws.run_noise(key_of(key, "fates"), rows, spans)
        is_random = noise / draws.NOISE_RANGE < flags.mask_random
        # A span's first tokens are written over, and its others are deleted.
        written = sizes
        if flags.replace_length >= 0:
            written = np.full_like(sizes, flags.replace_length)
        counts = np.diff(offsets_of(written)[offsets_of(spans)])
        data = tokens.data.copy()
        data[ranges(starts, written)] = self._fillers(
            is_random.repeat(written), counts, rows, key
        )
        is_kept = np.ones(len(data), bool)
        is_kept[ranges(starts + written, sizes - written)] = False
        masked = Ragged(data, tokens.lengths).keep(is_kept)
        if not flags.has_spans:
            return masked
        # There are as many empty spans as in fairseq on average. Their number varies
        # less, so that they fit in the room that the batch has for them.
        empty = draws.rounded(spans * self._empty_spans, key_of(key, "empty"), rows)
        room = flags.longest_masked(tokens.lengths) - masked.lengths
        added = np.minimum(empty, room)
        return self._inserted(masked, added, rows, key_of(key, "insert"))

    def _inserted(
        self, tokens: Ragged, added: np.ndarray, rows: np.ndarray, key: int
    ) -> Ragged:
        """Put ``added`` masks or random tokens into each row."""
        lengths = tokens.lengths + added
        places = _inner_places(key, rows, lengths - 2, added)
        randoms = _share(added, self._flags.mask_random)
        is_random = np.zeros(len(places), bool)
        is_random[draws.drawn_places(key_of(key, "fates"), rows, added, randoms)] = True
        is_old = np.ones(lengths.sum(), bool)
        is_old[places] = False
        data = np.empty(len(is_old), tokens.data.dtype)
        data[is_old] = tokens.data
        data[places] = self._fillers(is_random, added, rows, key)
        return Ragged(data, lengths)

    def _rotated(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        """In a share of the rows, move the tokens before some place to the end."""
        inner, starts = tokens.lengths - 2, tokens.starts
        is_rotated = draws.row_noise(key, rows) < self._flags.rotate * draws.NOISE_RANGE
        noise = draws.row_noise(key_of(key, "place"), rows)
        moved = draws.below(noise, inner + 1) * is_rotated
        one = np.ones_like(inner)
        begins = [starts, starts + 1 + moved, starts + 1, starts + 1 + inner]
        sizes = [one, inner - moved, moved, one]
        places = ranges(np.ravel(begins, "F"), np.ravel(sizes, "F"))
        return Ragged(tokens.data.take(places), tokens.lengths)

    def _fillers(
        self, is_random: np.ndarray, counts: np.ndarray, rows: np.ndarray, key: int
    ) -> np.ndarray:
        """Return ``counts`` tokens for each row: masks, or random ones where marked."""
        noise = draws.run_noise(key_of(key, "tokens"), rows, counts)
        randoms = self._ordinary.start + draws.below(noise, len(self._ordinary))
        return np.where(is_random, randoms, self._mask)


def _share(counts: np.ndarray, share: float) -> np.ndarray:
    """Return a share of each count, rounded up as fairseq does."""
    return np.ceil(counts * share).astype(np.int64)


def _inner_places(
    key: int, rows: np.ndarray, inner: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Draw among each row's ``inner`` places, which lie between its first and last."""
    frames = 2 * np.arange(len(rows)) + 1
    return draws.drawn_places(key, rows, inner, wanted) + frames.repeat(wanted)
