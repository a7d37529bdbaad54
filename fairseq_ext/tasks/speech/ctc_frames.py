"""Dropping the clips that are too short for CTC to write their transcripts."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq.models.wav2vec.wav2vec2 import ConvFeatureExtractionModel

from fairseq_ext.core.lengths import BARE, blocks
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.lineage import NO_ROWS
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.samples.rows import as_rows, token_column
from fairseq_ext.tasks.speech.rows import shortest_clips

TOO_MANY_LABELS = "too many labels for CTC"
#: Nobody says more letters in a second, so this limit needs no model.
_MOST_A_SECOND = 200


class Frames(NamedTuple):
    """A model has a frame for its first ``width`` samples, and for each ``stride``."""

    width: int = 1
    stride: int = 1

    @classmethod
    def of_model(cls, model: Any) -> Frames:
        parts = (
            m for m in model.modules() if isinstance(m, ConvFeatureExtractionModel)
        )
        width, stride = 1, 1
        for layer in next(parts, torch.nn.Identity()).modules():
            if isinstance(layer, torch.nn.Conv1d):
                width += (layer.kernel_size[0] - 1) * stride
                stride *= layer.stride[0]
        return cls(width, stride)

    def of(self, samples: np.ndarray) -> np.ndarray:
        return np.maximum((samples - self.width) // self.stride + 1, 0)


def without_unfit(
    rows: Corpus, frames: Frames, sample_rate: int, longest: int | None
) -> Corpus:
    """Drop the rows whose loss would be infinite in some use.

    Args:
        longest: The number of samples that the collater crops a longer clip to.
    """
    [labels], unfit = rows.source.label_files().values(), [NO_ROWS]
    for part in blocks(0, len(rows)):
        samples = shortest_clips(rows, part).clip(0, longest)
        listed, room = rows.source_rows(part), frames.of(samples)
        needed = labels.max_lengths(listed)[BARE].astype(np.int64)
        is_too_quick = needed * sample_rate > _MOST_A_SECOND * samples
        # CTC needs a frame of silence between two equal labels.
        close = np.flatnonzero(2 * needed > room)
        if len(close):
            tokens = token_column(as_rows(labels.fetch(listed[close], 1)), BARE)
            needed[close] += _repeats(tokens)
        unfit.append(part[is_too_quick | (needed > room)])
    return rows.without(np.concatenate(unfit), TOO_MANY_LABELS)


def _repeats(tokens: Ragged) -> np.ndarray:
    ids, owners = tokens.flat(), np.arange(len(tokens)).repeat(tokens.lengths)
    is_repeat = (ids[1:] == ids[:-1]) & (owners[1:] == owners[:-1])
    return np.bincount(owners[1:][is_repeat], minlength=len(tokens))
