"""The base of the datasets whose size is unknown."""

from collections.abc import Iterator, Sequence

import numpy as np

from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView, Ticket
from fairseq_ext.samples.rows import Samples

UNKNOWN_SIZE = (
    "the size of this {} is unknown, so it has no length and no index. Iterate over "
    "it, use BatchLoader in place of torch's DataLoader, or give it an epoch_size"
)


class Stream(DatasetView):
    """A dataset that is read only by ``tickets``, in order, and ``fetch_tickets``."""

    own_traits = Traits(runs_user_code=True, unsized=True)

    def __len__(self) -> int:
        raise TypeError(UNKNOWN_SIZE.format("stream"))

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        raise TypeError(UNKNOWN_SIZE.format("stream"))

    def tickets(self, epoch: int) -> Iterator[Ticket]:
        raise NotImplementedError

    def fetch_tickets(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        return [sample for _, sample in tickets]
