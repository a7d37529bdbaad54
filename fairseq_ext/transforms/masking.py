"""The noise of BERT and RoBERTa, drawn as by fairseq's ``MaskTokensDataset``."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core import draws
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.ragged import Ragged, ranges
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column
from fairseq_ext.transforms.words import Words, word_edges


@dataclass(frozen=True, kw_only=True)
class Masking:
    """The flags of fairseq's ``masked_lm`` that shape its noise."""

    mask_prob: float
    leave_unmasked_prob: float
    random_token_prob: float
    freq_weighted_replacement: bool
    mask_multiple_length: int
    mask_stdev: float
    #: Only fairseq's main branch has it. The target is then the whole row.
    skip_masking: bool = False

    def __post_init__(self) -> None:
        kept, replaced = self.leave_unmasked_prob, self.random_token_prob
        if not 0 < self.mask_prob < 1:
            raise ValueError(
                f"--mask-prob must be above 0 and below 1, not {self.mask_prob}"
            )
        if not (kept >= 0 and replaced >= 0 and kept + replaced <= 1):
            raise ValueError(
                "--leave-unmasked-prob and --random-token-prob are shares of the "
                f"masked tokens, at most 1 together, not {kept} and {replaced}"
            )
        if self.mask_multiple_length < 1:
            raise ValueError(
                "--mask-multiple-length must be at least 1, not "
                f"{self.mask_multiple_length}"
            )
        if not 0 <= self.mask_stdev < math.inf:
            raise ValueError(f"--mask-stdev must be 0 or more, not {self.mask_stdev}")


class MaskTokens(Transform):
    """Makes the samples of ``masked_lm`` from ``source``, under that task's names.

    The target has the tokens that were chosen, and padding elsewhere. With ``words``,
    all the pieces of a word are chosen together, and have one fate.
    """

    changes_lengths = False
    #: Read by ``resume/versions.py``.
    is_task_noise = True

    def __init__(
        self, flags: Masking, dictionary: Dictionary, words: Words | None, seed: int
    ) -> None:
        self._flags, self._words, self.seed = flags, words, seed
        self._pad, self._mask = dictionary.pad(), dictionary.index("<mask>")
        self._ordinary = range(dictionary.nspecial, len(dictionary))
        self._length_bounds = _normal_bounds(
            flags.mask_multiple_length, flags.mask_stdev
        )
        self._frequencies = None
        if flags.freq_weighted_replacement and flags.random_token_prob:
            counts = dictionary.count[dictionary.nspecial :]
            if not any(counts):
                raise ValueError(
                    "--freq-weighted-replacement needs counts, but those of the "
                    "dictionary are all 0. Remove the flag"
                )
            self._frequencies = StoredArray(draws.bounds_of(counts))

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        tokens = token_column(as_rows(samples), "source").holding(self._ordinary[-1])
        source = target = tokens.data
        if not self._flags.skip_masking:
            source, target = self._masked(tokens, rows, key)
        lengths = tokens.lengths
        return Rows(
            {
                "id": np.arange(len(rows)),
                "net_input.src_tokens": Ragged(source, lengths),
                "net_input.src_lengths": lengths,
                "target": Ragged(target, lengths),
                "nsentences": np.ones_like(lengths),
                "ntokens": lengths,
            }
        )

    def _masked(
        self, tokens: Ragged, rows: np.ndarray, key: int
    ) -> tuple[np.ndarray, np.ndarray]:
        flags = self._flags
        edges, firsts = word_edges(tokens, self._words)
        chosen = self._chosen_words(firsts, rows, key)
        counts = np.diff(chosen.searchsorted(firsts))
        fates = draws.run_noise(key_of(key, "fates"), rows, counts) / draws.NOISE_RANGE
        starts = edges[chosen]
        sizes = edges[chosen + 1] - starts
        places, fates = ranges(starts, sizes), fates.repeat(sizes)

        hidden = tokens.data[places]
        target = np.full_like(tokens.data, self._pad)
        target[places] = hidden
        source = tokens.data.copy()
        is_kept = fates >= 1 - flags.leave_unmasked_prob
        source[places] = np.where(is_kept, hidden, hidden.dtype.type(self._mask))
        replaced = places[fates < flags.random_token_prob]
        counts = np.diff(replaced.searchsorted(edges[firsts]))
        noise = draws.run_noise(key_of(key, "tokens"), rows, counts)
        source[replaced] = self._random_tokens(noise)
        return source, target

    def _chosen_words(
        self, firsts: np.ndarray, rows: np.ndarray, key: int
    ) -> np.ndarray:
        """Return the words to be predicted, ascending, given each row's first word."""
        flags, words = self._flags, np.diff(firsts)
        share = flags.mask_prob / flags.mask_multiple_length
        spans = draws.rounded(share * words, key, rows)
        starts = draws.drawn_places(key_of(key, "places"), rows, words, spans)
        if flags.mask_multiple_length == 1 and not flags.mask_stdev:
            return starts
        noise = draws.run_noise(key_of(key, "lengths"), rows, spans)
        lengths = draws.weighted(noise, self._length_bounds)
        # Spans may overlap, and end with their row.
        lengths = np.minimum(lengths, firsts[1:].repeat(spans) - starts)
        is_chosen = np.zeros(firsts[-1], bool)
        is_chosen[ranges(starts, lengths)] = True
        return np.flatnonzero(is_chosen)

    def _random_tokens(self, noise: np.ndarray) -> np.ndarray:
        if self._frequencies is None:
            return self._ordinary.start + draws.below(noise, len(self._ordinary))
        return self._ordinary.start + draws.weighted(noise, self._frequencies.array)


def _normal_bounds(mean: int, deviation: float) -> np.ndarray:
    """Return bounds that draw a rounded normal length, with 0 for any below that."""
    if not deviation:
        return draws.bounds_of([0] * mean + [1])
    lengths = range(int(mean + 7 * deviation) + 2)
    totals = [NormalDist(mean, deviation).cdf(length + 0.5) for length in lengths]
    return draws.bounds_of(np.diff([0, *totals]))
