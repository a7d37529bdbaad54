"""Sources of unknown or endless size."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.rules import count
from fairseq_ext.datasets.view import DatasetView, Ticket
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Sample, Samples, with_ids
from fairseq_ext.samples.trees import digest, measure

UNKNOWN_SIZE = (
    "the size of this {} is unknown, so it has no length and no index. Iterate over "
    "it, or give it an epoch_size"
)


class StreamDataset(DatasetView):
    """Any iterable, read lazily.

    Args:
        make_iterable: A function that starts the source from its beginning, or an
            object that can be iterated many times. A generator can be read once.
        epoch_size: Make each epoch the next so many rows, held in memory; a finite
            source wraps round. The stream then has a length and can join a mix. To
            resume, it is read again up to the epoch, and must give the same rows.

    Example:
        >>> numbers = StreamDataset(itertools.count, epoch_size=3)
        >>> numbers.set_epoch(2)
        >>> list(numbers)
        [3, 4, 5]
    """

    def __init__(
        self,
        make_iterable: Callable[[], Iterable[Sample]] | Iterable[Sample],
        *,
        epoch_size: int | None = None,
    ) -> None:
        if not callable(make_iterable) and not isinstance(make_iterable, Iterable):
            raise TypeError(
                "a stream needs an iterable, or a function that returns one, not "
                f"{type(make_iterable).__name__}"
            )
        self._source = Portable(make_iterable)
        self._was_started = False
        self.epoch_size = (
            None if epoch_size is None else count(epoch_size, "epoch_size")
        )
        self.sized = self.rows_vary = self.epoch_size is not None
        self.keeps_workers = not self.sized
        self._reader: Iterator[Sample] | None = None
        self._window: list[Sample] = []
        self._window_epoch = 0
        self._window_lengths: Lengths | None = None
        self._digests: dict[int, str] = {}

    def __len__(self) -> int:
        source: Any = self._source.value
        if self.epoch_size is None and not hasattr(source, "__len__"):
            raise TypeError(UNKNOWN_SIZE.format("stream"))
        return self.epoch_size or len(source)

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "_reader": None}
        if isinstance(self._source.value, Iterator):
            state.update(_source=Portable(iter(())), _was_started=True)
        return state

    def _one_pass(self) -> Iterator[Sample]:
        source = self._source.value
        if isinstance(source, Iterator) and self._was_started:
            raise RuntimeError(
                "this stream was made from an iterator, which cannot start again. "
                "Give StreamDataset the function that makes it"
            )
        self._was_started = True
        rows = 0
        try:
            for sample in source if isinstance(source, Iterable) else source():
                yield sample
                rows += 1
        except Exception as error:
            raise RuntimeError(
                f"the stream failed at row {rows:,}: {type(error).__name__}: {error}"
            ) from error

    def _round_and_round(self) -> Iterator[Sample]:
        while True:
            rows = self._one_pass()
            first = list(itertools.islice(rows, 1))
            if not first:
                raise ValueError(
                    "the stream gave no rows when it was started, so it cannot fill "
                    "an epoch. Its function must return a new iterable on each call"
                )
            yield from itertools.chain(first, rows)

    def _load(self, epoch: int) -> list[Sample]:
        """Move the window to ``epoch``, starting again only to go back."""
        if self.epoch_size is None:
            raise TypeError(UNKNOWN_SIZE.format("stream"))
        if epoch == self._window_epoch:
            return self._window
        reader, at = self._reader, self._window_epoch
        if reader is None or epoch < at:
            reader, at = self._round_and_round(), 0
        # A generator that has raised looks finished, so keep it only on success.
        self._reader, self._window_epoch, self._window_lengths = None, 0, None
        for number in range(at + 1, epoch + 1):
            self._window = []
            self._begin_window()
            rows = itertools.islice(reader, self.epoch_size)
            if number < epoch - 1:
                deque(rows, maxlen=0)
            else:
                self._window = list(rows)
                self._digests[number] = digest(self._window)
        self._digests = {e: d for e, d in self._digests.items() if e >= epoch - 1}
        self._reader, self._window_epoch = reader, epoch
        return self._window

    def _begin_window(self) -> None:
        """Called before each window is read."""

    def enter_epoch(self, epoch: int) -> None:
        if self.sized:
            self._load(epoch)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        window = self._load(epoch)
        return with_ids([window[index] for index in indices.tolist()], indices)

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        window = self._load(epoch)
        if self._window_lengths is None:
            self._window_lengths = measure(window)
        return {f: column[indices] for f, column in self._window_lengths.items()}

    def pull(self, epoch: int) -> Iterator[Ticket]:
        return super().pull(epoch) if self.sized else enumerate(self._one_pass())

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        if self.sized:
            return super().finish(tickets, epoch)
        return [sample for _, sample in tickets]

    def locate(self, index: int, epoch: int) -> str:
        return f"row {(epoch - 1) * (self.epoch_size or 0) + index} of the stream"

    def checksum(self, epoch: int) -> str:
        return str(self.epoch_size)

    def replays(self, epoch: int) -> list[str]:
        if epoch not in self._digests:
            self._load(epoch)
        return [self._digests[epoch]]
