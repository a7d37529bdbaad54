"""Clips of audio: the source of every speech task's rows."""

from __future__ import annotations

import numpy as np

from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.audio import resampled_length
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.rows import Rows


class Sounds(DatasetView):
    """A ``Sound`` for each clip. Its length is in samples at ``rate``."""

    own_traits = Traits(has_objects=True)

    def __init__(self, clips: Clips, rate: int) -> None:
        self.clips, self._rate = clips, rate

    def __len__(self) -> int:
        return len(self.clips)

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        return Rows.of(self.clips.sounds(indices, self._rate))

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        stretches = self.clips.stretches
        frames, rates = stretches["frames"][indices], stretches["rate"][indices]
        return {BARE: resampled_length(frames, rates, self._rate)}

    def locate(self, index: int, epoch: int) -> str:
        return self.clips.origin(index)

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return self.clips.origin.places(indices, self.clips.described(indices))

    def checksum(self, epoch: int) -> str:
        return f"{self.clips.content}:{self._rate}"

    def file_hashes(self) -> list[str]:
        return [self.clips.content]
