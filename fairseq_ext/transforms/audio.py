"""The maps of audio: another speed, and noise from recordings."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairseq_ext.core.draws import NOISE_RANGE, below, row_noise, threshold_of
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.corpus.steps import Step
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.audio import Sound
from fairseq_ext.formats.noises import Noises
from fairseq_ext.formats.streams import list_files
from fairseq_ext.samples.rows import Samples, as_rows, values_of
from fairseq_ext.transforms.field import OneField

SLOWEST, FASTEST = 0.25, 4


class _AudioTransform(OneField):
    """Changes the waveforms in ``field``, or the samples if they are bare tensors."""

    def changed(self, sounds: list[Sound], rows: np.ndarray, key: int) -> list[Sound]:
        raise NotImplementedError

    def code_key(self) -> None:
        return None

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        table = as_rows(samples)
        name = BARE if table.bare else self.field
        if name not in table.columns:
            raise ValueError(
                f"the samples have no field {name!r}; they have "
                f"{', '.join(map(repr, table.columns))}"
            )
        given = values_of(name, table.columns[name])
        sounds = self.changed(list(map(self._sound_in, given)), rows, key)
        results = [
            new if isinstance(old, Sound) else torch.from_numpy(new.waveform())
            for old, new in zip(given, sounds, strict=True)
        ]
        return table.replace(name, results)

    def _sound_in(self, value: Any) -> Sound:
        if isinstance(value, Sound):
            return value
        waveform = np.asarray(value)
        if waveform.ndim != 1 or waveform.dtype.kind != "f":
            raise ValueError(
                f"{type(self).__name__} needs a waveform, a vector of floats, in field "
                f"{self.field!r}, but one sample holds {str(value)[:60]!r}"
            )
        return Sound.of(waveform.astype(np.float32, copy=False))


class Speed(_AudioTransform):
    """Plays each use of a clip at one of these speeds, which changes its pitch too.

    Example:
        >>> import torch
        >>> from fairseq_ext import MappedDataset
        >>> len(MappedDataset([torch.zeros(1100)], Speed([1.1]))[0])
        1000
    """

    has_random_lengths = True

    def __init__(
        self,
        factors: float | Sequence[float] = (0.9, 1.0, 1.1),
        *,
        field: str = "source",
        seed: int = 1,
    ) -> None:
        super().__init__(field)
        self.factors, self.seed = checked_factors(factors), seed

    def step(self, before: DatasetView, depth: int, salt: int) -> Step:
        return _SpeedStep(self, before, depth, salt)

    def drawn(self, rows: np.ndarray, key: int) -> np.ndarray:
        return self.factors[below(row_noise(key, rows), len(self.factors))]

    def at(self, lengths: Lengths, factors: np.ndarray | float) -> Lengths:
        """Return the lengths at one speed, or at each row's own."""
        name = self.name_in(lengths)
        return {**lengths, name: _length_at(lengths[name], factors)}

    def max_lengths(self, lengths: Lengths) -> Lengths:
        return self.at(lengths, self.factors.min())

    def changed(self, sounds: list[Sound], rows: np.ndarray, key: int) -> list[Sound]:
        factors = self.drawn(rows, key)
        lengths = _length_at(np.array([sound.length for sound in sounds]), factors)
        return [
            dataclasses.replace(sound, step=sound.step * factor, length=length)
            for sound, factor, length in zip(
                sounds, factors.tolist(), lengths.tolist(), strict=True
            )
        ]


class _SpeedStep(Step):
    """Finds the new lengths from the old ones, so that no audio is read."""

    transform: Speed

    def lengths(self, rows: np.ndarray, uses: Uses) -> Lengths:
        factors = self.transform.drawn(*self.noise(rows, uses))
        return self.transform.at(self.before.lengths_of_uses(rows, uses), factors)


def checked_factors(factors: float | Sequence[float]) -> np.ndarray:
    given = list(factors) if isinstance(factors, Iterable) else [factors]
    if not given or not all(
        isinstance(f, numbers.Real) and SLOWEST <= float(f) <= FASTEST for f in given
    ):
        raise ValueError(
            f"speeds are factors from {SLOWEST} to {FASTEST}, as in [0.9, 1.0, 1.1], "
            f"not {factors!r}"
        )
    return np.array(given, np.float64)


def _length_at(lengths: np.ndarray, factors: np.ndarray | float) -> np.ndarray:
    return np.maximum(np.floor(lengths / factors + 0.5), lengths > 0).astype(np.int64)


class Noise(_AudioTransform):
    """Adds a stretch of one of some recordings to a share ``p`` of the uses of clips.

    Args:
        files: A path, a glob, or several. A recording is looped if it is short.
        snr: The ratio of the clip's power to the noise's, in dB: one number, or the
            least and the greatest.
        sample_rate: That of the clips. The recordings are resampled to it.
    """

    changes_lengths = False

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        p: float = 1,
        snr: float | Sequence[float] = (5, 20),
        *,
        sample_rate: int = 16_000,
        field: str = "source",
        seed: int = 1,
    ) -> None:
        super().__init__(field)
        self._threshold, self._snr = threshold_of(p, "p"), checked_snr(snr)
        self._noises, self.seed = Noises(list_files(files), sample_rate), seed

    def files(self) -> list[Path]:
        return self._noises.files

    def changed(self, sounds: list[Sound], rows: np.ndarray, key: int) -> list[Sound]:
        uses, numbers, starts, ratios = (
            row_noise(key_of(key, purpose), rows)
            for purpose in ("uses", "recordings", "starts", "ratios")
        )
        numbers, (least, most) = below(numbers, len(self._noises)), self._snr
        changed = list(sounds)
        for at in np.flatnonzero(uses < self._threshold).tolist():
            clip = sounds[at].waveform()
            if len(clip):
                place = starts[at] / NOISE_RANGE
                noise = self._noises.stretch(numbers[at], place, len(clip))
                snr = least + (most - least) * ratios[at] / NOISE_RANGE
                noise *= math.sqrt(clip @ clip / (noise @ noise) / 10 ** (snr / 10))
                changed[at] = Sound.of(np.add(noise, clip, out=noise))
        return changed


def checked_snr(snr: float | Sequence[float]) -> tuple[float, float]:
    bounds = list(snr) if isinstance(snr, Iterable) else [snr]
    are_numbers = all(isinstance(n, numbers.Real) and abs(n) <= 100 for n in bounds)
    if not (len(bounds) in (1, 2) and are_numbers and bounds[0] <= bounds[-1]):
        raise ValueError(
            "`snr` is a ratio from -100 to 100 dB, or the least and the greatest, as "
            f"in [5, 20], not {snr!r}"
        )
    return bounds[0], bounds[-1]
