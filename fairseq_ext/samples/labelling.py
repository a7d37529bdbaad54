"""Keeping track of which row is which, from a fetch to the batch made of it."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fairseq_ext.samples.rows import Rows, Samples, with_ids


class Labelled(dict[Any, Any]):
    """A sample that remembers the number of its corpus, out of a collator's sight."""

    corpus = 0

    @classmethod
    def each(cls, samples: Samples, corpora: np.ndarray) -> Samples:
        if type(samples[0]) not in (dict, cls):
            return samples
        labelled = [cls(s) if type(s) in (dict, cls) else s for s in samples]
        for sample, corpus in zip(labelled, corpora.tolist(), strict=True):
            if type(sample) is cls:
                sample.corpus = corpus
        return labelled

    @classmethod
    def corpora(cls, samples: Samples) -> np.ndarray | None:
        if isinstance(samples, Rows) or any(type(s) is not cls for s in samples):
            return None
        return np.array([sample.corpus for sample in samples])


def ids_in(samples: Samples) -> Any:
    """Return the samples' ids as an array, or None unless each has an integer."""
    if isinstance(samples, Rows):
        ids: Any = samples.columns.get("id", [None])
    else:  # fairseq's speech items call it `index`.
        ids = [
            s.get("id") if isinstance(s, Mapping) else getattr(s, "index", None)
            for s in samples
        ]
    if isinstance(ids, np.ndarray):
        return ids if ids.dtype.kind in "iu" and ids.ndim == 1 else None
    is_whole = all(isinstance(i, numbers.Integral) or _is_scalar(i) for i in ids)
    return np.array([int(i) for i in ids]) if is_whole else None


def are_ids(samples: Samples, indices: np.ndarray | None) -> bool:
    """Say whether rows have a column of ids that holds these indices."""
    ids = samples.columns.get("id") if isinstance(samples, Rows) else None
    is_array = isinstance(ids, np.ndarray) and indices is not None
    return is_array and ids.tobytes() == indices.tobytes()  # type: ignore[union-attr]


def _is_scalar(value: Any) -> bool:
    return getattr(value, "shape", None) == ()


def batch_order(batch: Any, samples: Samples, collate: Callable[..., Any]) -> Any:
    """Return which sample each row of a batch is: collators sort and leave out rows.

    A batch without ids is taken to be in the samples' order.
    """
    if "id" not in batch:
        return slice(None)
    given, found = ids_in(samples), np.asarray(batch["id"]).reshape(-1)
    if given is not None:
        order = given.argsort()
        ranked = given[order]
        at = ranked[:-1].searchsorted(found)
        if (ranked[1:] != ranked[:-1]).all() and np.array_equal(ranked[at], found):
            return order[at]
    if not isinstance(samples[0], dict) or "id" not in samples[0]:
        return slice(None)
    # The user's ids repeat, or are text. Collating again with ours tells the order.
    again = collate(with_ids(samples, np.arange(len(samples)), add=True))
    return np.asarray(again["id"], np.int64).reshape(-1)
