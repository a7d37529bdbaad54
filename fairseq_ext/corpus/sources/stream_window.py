"""A stream divided into epochs of a fixed number of rows."""

import itertools
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.corpus.streaming import Stream
from fairseq_ext.corpus.traits import NEW_ROWS, Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.rows import Sample, Samples
from fairseq_ext.samples.trees import digest, measure


class StreamWindow(DatasetView):
    """In each epoch, the next ``size`` rows of a stream, held in memory.

    The stream's tickets must hold finished samples: no map is applied to them.
    """

    own_traits = NEW_ROWS | Traits(runs_user_code=True, holds_rows=True)

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream, self._size = stream, size
        self._reader: Iterator[Sample] | None = None
        self._reader_pid = os.getpid()
        self._held: list[Sample] = []
        self._held_epoch = 0
        self._held_lengths: Lengths | None = None
        self._digests: dict[int, str] = {}

    def __len__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def _cycle(self) -> Iterator[Sample]:
        """Yield the stream's samples, starting it again whenever it ends."""
        while True:
            position = -1
            for position, sample in self._stream.tickets(1):  # noqa: B007
                yield sample
            if position < 0:
                raise ValueError(
                    "the stream gave no rows when it was started, so it cannot fill "
                    "an epoch. Its function must return a new iterable on each call"
                )

    def enter_epoch(self, epoch: int) -> None:
        """Move the window to ``epoch``. To go back, the stream is started again."""
        if epoch < 1:
            raise ValueError(
                f"a stream has no rows for epoch {epoch}. Epochs are counted from 1, "
                "so call set_epoch(epoch + 1)"
            )
        reader, at = self._reader, self._held_epoch
        if epoch == at:
            return
        # A forked worker must not go on with its parent's reader: they would share
        # the position in any open file.
        if reader is None or epoch < at or self._reader_pid != os.getpid():
            reader, at, self._reader_pid = self._cycle(), 0, os.getpid()
        # A generator that has raised looks finished, so keep it only on success.
        self._reader, self._held_epoch, self._held_lengths = None, 0, None
        for number in range(at + 1, epoch + 1):
            self._begin_window()
            rows = itertools.islice(reader, self._size)
            if number < epoch - 1:
                deque(rows, maxlen=0)
            else:  # The window before is hashed too, for a checkpoint at its end.
                self._held = list(rows)
                self._digests[number] = digest(self._held)
        self._digests = {e: d for e, d in self._digests.items() if e >= epoch - 1}
        self._reader, self._held_epoch = reader, epoch

    def _begin_window(self) -> None:
        self._held = []

    def _window_lengths(self) -> Lengths:
        return measure(self._held)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        self.enter_epoch(epoch)
        samples = [self._held[index] for index in indices.tolist()]
        return self.renumbered(samples, indices, epoch)

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        self.enter_epoch(epoch)
        self._held_lengths = self._held_lengths or self._window_lengths()
        return {field: column[indices] for field, column in self._held_lengths.items()}

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return Places.of(None, (uses.epoch - 1) * self._size + indices + 1)

    def locate(self, index: int, epoch: int) -> str:
        return f"row {(epoch - 1) * self._size + index} of the stream"

    def checksum(self, epoch: int) -> str:
        return str(self._size)

    def replays(self, epoch: int) -> list[str]:
        if epoch not in self._digests:
            self.enter_epoch(epoch)
        return [self._digests[epoch]]
