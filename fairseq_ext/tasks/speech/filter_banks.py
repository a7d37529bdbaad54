"""The input of speech to text, made from a waveform as fairseq would make it."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDatasetItem

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.formats.audio import audio_library
from fairseq_ext.recipe.building.schema import TRANSCRIPT
from fairseq_ext.samples.rows import Sample, Samples
from fairseq_ext.samples.seeding import reseed, seeded
from fairseq_ext.tasks.speech.rows import SOURCE, Finishing

#: Kaldi's frames are 25 ms long, and one begins every 10 ms.
_FRAME_MS, SHIFT_MS = 25, 10


def sample_rate_of(cfg: Any) -> int:
    """Return the rate that a config's audio is brought to."""
    asked = cfg.use_sample_rate if cfg.use_audio_input else None
    return int(asked or cfg.config.get("use_sample_rate") or cfg.sample_rate)


def frames_in(samples: np.ndarray, cfg: Any) -> np.ndarray:
    """Return the length of the input that so many samples give."""
    if cfg.use_audio_input:
        return samples
    rate = sample_rate_of(cfg)
    width, shift = rate * _FRAME_MS // 1000, rate * SHIFT_MS // 1000
    return np.maximum((samples - width) // shift + 1, 0)


def filter_banks(waveform: np.ndarray, rate: int, bins: int) -> np.ndarray:
    """Return Kaldi's log mel energies, of shape (frames, bins), without dither."""
    kaldi = audio_library("kaldi_native_fbank")
    options = kaldi.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = rate, 0
    options.mel_opts.num_bins = bins
    banks = kaldi.OnlineFbank(options)
    # Kaldi takes the values of 16-bit integers.
    banks.accept_waveform(rate, (waveform * 2**15).tolist())
    banks.input_finished()
    frames = list(map(banks.get_frame, range(banks.num_frames_ready)))
    return np.array(frames, np.float32).reshape(-1, bins)


def source_of(stock: Any, waveform: np.ndarray) -> torch.Tensor:
    """Do what the stock dataset's ``_get_source_audio`` does after it reads a file."""
    cfg = stock.cfg
    if cfg.use_audio_input:
        source = torch.from_numpy(waveform)
        if cfg.standardize_audio:
            return torch.nn.functional.layer_norm(source, source.shape)
        return source
    features = filter_banks(waveform, sample_rate_of(cfg), cfg.input_feat_per_channel)
    if stock.feature_transforms is not None:
        features = stock.feature_transforms(features)
    return torch.from_numpy(features).float()


class Items(Finishing):
    """Makes the samples of a ``SpeechToTextDataset``."""

    def __init__(self, stock: Any, seed: int) -> None:
        super().__init__(stock, stock.collater)
        if stock.feature_transforms is not None:  # SpecAugment draws from NumPy.
            self.seed = seed

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        if self.seed is None:
            return super().apply(samples, rows, key)
        items: list[Sample] = []
        with seeded(key):
            for at, row in enumerate(rows.tolist()):
                reseed(key_of(key, row))
                items += super().apply(samples[at : at + 1], rows[at : at + 1], key)
        return items

    def sample(self, row: int, waveform: np.ndarray, labels: dict[str, Any]) -> Sample:
        source = source_of(self.stock, waveform)
        speaker = labels.get("speaker")
        return SpeechToTextDatasetItem(row, source, labels[TRANSCRIPT], speaker)

    def max_lengths(self, lengths: Lengths) -> Lengths:
        frames = frames_in(lengths[SOURCE], self.stock.cfg)
        return {"frames": frames, TRANSCRIPT: lengths[TRANSCRIPT]}

    def stock_with_sizes(self, sizes: np.ndarray) -> Any:
        stock = copy.copy(self.stock)
        stock.n_frames, stock.n_samples = frames_in(sizes, stock.cfg), len(sizes)
        return stock
