"""Finding out how someone else's dataset behaves."""

from typing import Any

import numpy as np
import torch
from fairseq import data
from fairseq.data.indexed_dataset import IndexedDataset, MMapIndexedDataset

from fairseq_ext.corpus.traits import comes_from

_STORAGE = (
    list,
    tuple,
    range,
    np.ndarray,
    torch.Tensor,
    torch.utils.data.TensorDataset,
)
#: Classes whose ``ordered_indices`` is known to list each row once. Others are tried.
_PLAIN_ORDERS = (
    "ConcatDataset",
    "DatasetView",
    "DenoisingDataset",
    "FairseqDataset",
    "LanguagePairDataset",
    "MonolingualDataset",
    "RawAudioDataset",
    "SortDataset",
    "SpeechToTextDataset",
)


def is_storage(dataset: Any) -> bool:
    """Say whether reading and collating its rows runs no code of a user's."""
    return type(dataset) in _STORAGE


def is_deterministic(dataset: Any) -> bool:
    """Say whether a dataset is known not to use the global random generators."""
    if type(dataset) is data.LanguagePairDataset:
        return all(s is None or is_deterministic(s) for s in (dataset.src, dataset.tgt))
    return is_storage(dataset) or isinstance(
        dataset, MMapIndexedDataset | IndexedDataset
    )


def uses_epoch(dataset: Any) -> bool:
    """Say whether ``set_epoch`` may have an effect on a dataset."""
    method = getattr(type(dataset), "set_epoch", data.FairseqDataset.set_epoch)
    if method is data.FairseqDataset.set_epoch:
        return False
    if not comes_from(method, "fairseq.data") or hasattr(dataset, "epoch"):
        return True
    # fairseq's wrappers only pass the epoch on.
    parts = [
        *getattr(dataset, "defn", {}).values(),
        *getattr(dataset, "datasets", ()),
        *([dataset.dataset] if hasattr(dataset, "dataset") else ()),
    ]
    return not parts or any(map(uses_epoch, parts))


def reads_batches(dataset: Any) -> bool:
    """Say whether ``__getitems__`` can be used without bypassing ``__getitem__``."""
    for cls in type(dataset).__mro__:
        if vars(cls).keys() & {"__getitems__", "__getitem__"}:
            return callable(vars(cls).get("__getitems__"))
    return False


def _implementer(dataset: Any, hook: str) -> tuple[Any, str]:
    """Return the dataset that a hook is forwarded to, and the class that defines it."""
    while getattr(type(dataset), hook, None) is getattr(data.BaseWrapperDataset, hook):
        dataset = dataset.dataset
    method = getattr(type(dataset), hook, getattr(data.FairseqDataset, hook))
    return dataset, method.__qualname__.partition(".")[0]


def own_planning(dataset: Any) -> str | None:
    """Describe how a dataset chooses its own rows or batches. None if it does not."""
    part, sorter = _implementer(dataset, "ordered_indices")
    if sorter == "RoundRobinZipDatasets":
        return "pairs the rows of its parts, and applies a length limit to each"
    if sorter not in _PLAIN_ORDERS and len(part):
        if hasattr(part, "set_epoch"):
            part.set_epoch(getattr(part, "epoch", None) or 1)
        if not np.array_equal(np.sort(part.ordered_indices()), np.arange(len(part))):
            return "samples its own rows in ordered_indices"
    _, batcher = _implementer(dataset, "batch_by_size")
    if batcher not in ("FairseqDataset", "DatasetView"):
        return "forms its own batches in batch_by_size"
    return None
