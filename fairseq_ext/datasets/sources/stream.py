"""Sources of unknown or endless size, and windows on them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.rules import count
from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.streaming import Stream, Ticket
from fairseq_ext.datasets.traits import NEW_ROWS, Traits
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Sample, Samples
from fairseq_ext.samples.trees import digest, measure


class _Iterated(Stream):
    def __init__(self, source: Any) -> None:
        self._source, self._was_started = Portable(source), False

    def __len__(self) -> int:
        source = self._source.value
        return len(source) if hasattr(source, "__len__") else super().__len__()

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._source.value, Iterator):
            return {**vars(self), "_source": Portable(iter(())), "_was_started": True}
        return self.__dict__

    def pull(self, epoch: int) -> Iterator[Ticket]:
        source, rows = self._source.value, 0
        if isinstance(source, Iterator) and self._was_started:
            raise RuntimeError(
                "this stream was made from an iterator, which cannot start again. "
                "Give StreamDataset the function that makes it"
            )
        self._was_started = True
        try:
            for sample in source if isinstance(source, Iterable) else source():
                yield rows, sample
                rows += 1
        except Exception as error:
            raise RuntimeError(
                f"the stream failed at row {rows:,}: {type(error).__name__}: {error}"
            ) from error


class Window(DatasetView):
    """In each epoch, the next ``size`` rows of a stream whose tickets are samples."""

    own_traits = NEW_ROWS | Traits(runs_user_code=True, holds_rows=True)

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream, self._size = stream, size
        self._reader: Iterator[Sample] | None = None
        self._held: list[Sample] = []
        self._held_epoch = 0
        self._held_lengths: Lengths | None = None
        self._digests: dict[int, str] = {}

    def __len__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def _round_and_round(self) -> Iterator[Sample]:
        while True:
            position = -1
            for position, sample in self._stream.pull(1):  # noqa: B007
                yield sample
            if position < 0:
                raise ValueError(
                    "the stream gave no rows when it was started, so it cannot fill "
                    "an epoch. Its function must return a new iterable on each call"
                )

    def enter_epoch(self, epoch: int) -> None:
        """Move the window to ``epoch``, starting again only to go back."""
        reader, at = self._reader, self._held_epoch
        if epoch == at:
            return
        if reader is None or epoch < at:
            reader, at = self._round_and_round(), 0
        # A generator that has raised looks finished, so keep it only on success.
        self._reader, self._held_epoch, self._held_lengths = None, 0, None
        for number in range(at + 1, epoch + 1):
            self._begin_window()
            rows = itertools.islice(reader, self._size)
            if number < epoch - 1:
                deque(rows, maxlen=0)
            else:  # A checkpoint at the end of an epoch has the last window's hash.
                self._held = list(rows)
                self._digests[number] = digest(self._held)
        self._digests = {e: d for e, d in self._digests.items() if e >= epoch - 1}
        self._reader, self._held_epoch = reader, epoch

    def _begin_window(self) -> None:
        self._held = []

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        self.enter_epoch(epoch)
        samples = [self._held[index] for index in indices.tolist()]
        return self.renumbered(samples, indices, epoch)

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        self.enter_epoch(epoch)
        self._held_lengths = self._held_lengths or measure(self._held)
        return {field: column[indices] for field, column in self._held_lengths.items()}

    def locate(self, index: int, epoch: int) -> str:
        return f"row {(epoch - 1) * self._size + index} of the stream"

    def checksum(self, epoch: int) -> str:
        return str(self._size)

    def replays(self, epoch: int) -> list[str]:
        if epoch not in self._digests:
            self.enter_epoch(epoch)
        return [self._digests[epoch]]


class StreamDataset(Facade):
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
        stream, self.epoch_size = _Iterated(make_iterable), epoch_size
        is_whole = epoch_size is None
        super().__init__(
            stream if is_whole else Window(stream, count(epoch_size, "epoch_size"))
        )

    def checksum(self, epoch: int) -> str:
        return self.inner.checksum(epoch)
