"""Reading a dataset of unknown size, in two steps.

``pull`` runs in the main process. It reads the source in order, and yields a *ticket*
for each row. ``finish`` turns tickets into samples by applying the maps, and can run
in any worker.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fairseq_ext.corpus.routed import RowWise
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.rows import Samples

#: A row's position, and the data that ``finish`` needs for it: often the raw sample.
Ticket = tuple[int, Any]
UNKNOWN_SIZE = (
    "the size of this {} is unknown, so it has no length and no index. Iterate over "
    "it, use BatchLoader in place of torch's DataLoader, or give it an epoch_size"
)


class Stream(DatasetView):
    """A dataset that is read by ``pull``, in order, and then by ``finish``."""

    own_traits = Traits(runs_user_code=True, unsized=True)

    def __len__(self) -> int:
        raise TypeError(UNKNOWN_SIZE.format("stream"))

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        raise TypeError(UNKNOWN_SIZE.format("stream"))

    def pull(self, epoch: int) -> Iterator[Ticket]:
        raise NotImplementedError

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        return [sample for _, sample in tickets]


def pull(view: DatasetView, epoch: int) -> Iterator[Ticket]:
    """Yield a ticket for each row of any dataset."""
    while view.traits.unsized and isinstance(view, RowWise):
        view = view.inner
    if isinstance(view, Stream):
        return view.pull(epoch)
    positions = itertools.count() if view.traits.unsized else range(len(view))
    return ((position, None) for position in positions)


def finish(view: DatasetView, tickets: Sequence[Ticket], epoch: int) -> Samples:
    """Turn tickets into samples."""
    if isinstance(view, Stream):
        return view.finish(tickets, epoch)
    if view.traits.unsized and isinstance(view, RowWise):
        samples = finish(view.inner, tickets, epoch)
        return view.rewrite(samples, positions_of(tickets), epoch)
    return view.fetch(positions_of(tickets), epoch)


def positions_of(tickets: Sequence[Ticket]) -> np.ndarray:
    return np.fromiter((ticket[0] for ticket in tickets), np.int64, len(tickets))
