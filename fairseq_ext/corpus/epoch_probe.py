"""Finding out whether a user's method uses its epoch, by calling it without one."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from fairseq_ext.samples.rows import Samples
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import leaves


class _NoEpoch:
    """Stands in for the epoch. Arithmetic fails on any object, and here all else."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the epoch was used")

    __bool__ = __eq__ = __hash__ = __repr__ = _refuse


def _without_epoch(method: Callable[..., Any], indices: np.ndarray) -> Any:
    epoch = _NoEpoch()
    result, is_held = method(indices, epoch), weakref.ref(epoch)
    del epoch
    # The result is searched only if something still holds the stand-in.
    if is_held() is not None and any(x is is_held() for _, x in leaves(result)):
        raise TypeError("the epoch was returned")
    return result


def uses_epoch(method: Callable[..., Any], blocks: Iterable[np.ndarray]) -> bool:
    """Say whether ``method(indices, epoch)`` fails without an epoch, or returns it."""
    try:
        with seeded(0):
            for indices in blocks:
                _without_epoch(method, indices)
    except Exception:
        return True
    return False


def read_without_epoch(
    fetch: Callable[..., Samples], indices: np.ndarray, name: str
) -> Samples:
    """Fetch from a dataset that was found not to vary, and hold it to that."""
    try:
        samples: Samples = _without_epoch(fetch, indices)
        return samples
    except Exception:
        fetch(indices, 1)  # If the fault is another, this raises it.
    raise ValueError(
        f"{name}.fetch uses the epoch for some of the rows {indices[:9].tolist()}, "
        "though not for most. Set varies_by_epoch = True on its class"
    )
