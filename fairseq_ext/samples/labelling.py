"""Finding the corpus of each row of a batch, whose collater may have reordered them."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fairseq_ext.samples.rows import Rows, Samples, has_id, with_ids


class Labelled(dict[Any, Any]):
    """A sample with its corpus's number in an attribute, which collaters do not see."""

    corpus = 0

    @classmethod
    def each(cls, samples: Samples, corpora: np.ndarray) -> Samples:
        """Return the samples with their labels. Only plain dicts can be labelled."""
        if type(samples[0]) not in (dict, cls):
            return samples
        labelled = [cls(s) if type(s) in (dict, cls) else s for s in samples]
        for sample, corpus in zip(labelled, corpora.tolist(), strict=True):
            if type(sample) is cls:
                sample.corpus = corpus
        return labelled

    @classmethod
    def corpora(cls, samples: Samples) -> np.ndarray | None:
        """Return the samples' labels, or None unless each has one."""
        if isinstance(samples, Rows) or any(type(s) is not cls for s in samples):
            return None
        return np.array([sample.corpus for sample in samples])


def ids_in(samples: Samples) -> np.ndarray | None:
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
    are_integers = all(isinstance(i, numbers.Integral) or _is_scalar(i) for i in ids)
    return np.array([int(i) for i in ids]) if are_integers else None


def are_ids(samples: Samples, indices: np.ndarray | None) -> bool:
    """Say whether rows have a column of ids that holds these indices."""
    ids = samples.columns.get("id") if isinstance(samples, Rows) else None
    if indices is None or not isinstance(ids, np.ndarray):
        return False
    return ids.tobytes() == indices.tobytes()


def _is_scalar(value: object) -> bool:
    return getattr(value, "shape", None) == ()


def corpora_in_batch(
    batch: Mapping[str, Any],
    samples: Samples,
    corpora: np.ndarray,
    collate: Callable[[Samples], Any],
) -> np.ndarray:
    """Return the corpus of each row of ``batch``, given that of each sample.

    Collaters sort rows and leave some out, so rows are matched to samples by ``id``.
    If the batch or the samples have no ids, the rows are taken to be in order.
    """
    if "id" not in batch:
        return corpora
    sample_ids, is_ambiguous = ids_in(samples), False
    if sample_ids is not None:
        order = sample_ids.argsort()
        ids, by_id = sample_ids[order], corpora[order]
        is_ambiguous = bool(((ids[1:] == ids[:-1]) & (by_id[1:] != by_id[:-1])).any())
        batch_ids = np.asarray(batch["id"]).reshape(-1)
        positions = ids[:-1].searchsorted(batch_ids)
        if not is_ambiguous and np.array_equal(ids[positions], batch_ids):
            return by_id[positions]
    if has_id(samples[0]):
        # The ids are text, or repeat across corpora. Collating once more, with each
        # sample's position as its id, shows the order.
        again = collate(with_ids(samples, np.arange(len(samples)), add=True))
        return corpora[np.asarray(again["id"], np.int64).reshape(-1)]
    if is_ambiguous:
        raise ValueError(
            "cannot tell the corpus of each row: the collater may reorder rows, and "
            "their ids repeat. Give each sample a unique id, make the samples dicts, "
            "or use one-corpus batches"
        )
    return corpora
