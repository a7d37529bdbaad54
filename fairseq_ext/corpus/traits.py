"""Flags that tell the reader of a dataset what it must take care of."""

import enum
import functools
import operator
from typing import NamedTuple


class Traits(NamedTuple):
    """Flags for readers. A parent's are the OR of its children's and its own."""

    #: A sample can differ between epochs, if only by its noise.
    samples_vary: bool = False
    #: A sample's lengths can differ between epochs.
    lengths_vary: bool = False
    #: An index can stand for another row in each epoch.
    rows_vary: bool = False
    #: Each use of a row in an epoch gets noise of its own, or the next variant.
    varies_by_use: bool = False
    #: Rows are joined with their neighbours.
    has_joins: bool = False
    #: A fetch may run users' code, so each batch is fetched alone, under its own seed.
    runs_user_code: bool = False
    #: Rows are loaded for one epoch, so workers must be started again for the next.
    holds_rows: bool = False
    #: A sample's ``id`` is the user's data, and not fairseq's row number.
    own_ids: bool = False
    #: The dataset has no length, and can only be read in order from its start.
    unsized: bool = False
    #: Each batch must come from one corpus.
    one_corpus: bool = False
    #: A mix's weights change between updates, which fairseq's iterator cannot follow.
    steered: bool = False
    #: ``lengths`` leaves out target tokens that the loss ignores, such as a prompt's.
    #: Measuring the samples would count them.
    omits_padding: bool = False
    #: Samples are Python objects, whose lengths do not tell how much memory they take.
    has_objects: bool = False

    @property
    def fetches_one_batch(self) -> bool:
        """Whether each batch must be fetched alone."""
        return self.runs_user_code or self.has_objects

    def __or__(self, other: "Traits") -> "Traits":
        return _union(self, other)


@functools.cache  # Thousands of datasets then share a few tuples, also in a pickle.
def _union(first: Traits, second: Traits) -> Traits:
    return Traits(*map(operator.or_, first, second))


#: The traits of a dataset that has other rows in each epoch.
NEW_ROWS = Traits(samples_vary=True, lengths_vary=True, rows_vary=True)


class MixKind(enum.IntEnum):
    """How a dataset draws its epochs. Nested mixes have the highest kind among them."""

    #: Whole passes over every corpus, or no mix at all.
    PASSES = 0
    #: Ratios, of which some are fractions.
    RATIOS = 1
    WEIGHTS = 2


def comes_from(method: object, package: str) -> bool:
    """Say whether ``method`` was defined in a module of ``package``."""
    # A function made by `exec` may have no module.
    return str(getattr(method, "__module__", "")).startswith(f"{package}.")
