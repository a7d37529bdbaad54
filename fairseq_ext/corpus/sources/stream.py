"""Any iterable as a dataset, whether its size is unknown or endless."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fairseq_ext.core.rules import count
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.sources.stream_window import StreamWindow
from fairseq_ext.corpus.streaming import Stream
from fairseq_ext.corpus.view import Ticket
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Sample


class _Iterated(Stream):
    """A user's iterable, or the function that returns one."""

    def __init__(self, source: Any) -> None:
        self._source, self._was_started = Portable(source), False

    def __len__(self) -> int:
        source = self._source.value
        return len(source) if hasattr(source, "__len__") else super().__len__()

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._source.value, Iterator):  # It can be read only once.
            return {**vars(self), "_source": Portable(iter(())), "_was_started": True}
        return self.__dict__

    def tickets(self, epoch: int) -> Iterator[Ticket]:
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


class StreamDataset(Composed):
    """Any iterable, read lazily.

    Args:
        make_iterable: A function that starts the source from its beginning, or an
            object that can be iterated many times. A generator can be read once.
        epoch_size: Make each epoch the next so many rows, held in memory; a finite
            source wraps round. The stream then has a length and can join a mix. To
            resume, it is read again up to the epoch, and must give the same rows.

    Example:
        >>> import itertools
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
        if epoch_size is None:
            super().__init__(Corpus(stream))
        else:
            window = StreamWindow(stream, count(epoch_size, "epoch_size"))
            super().__init__(Corpus(window))
