"""Following rows down through fairseq's own datasets, to their files and lines."""

from __future__ import annotations

from typing import Any

import numpy as np

from fairseq_ext.core.ragged import by_part, ranges
from fairseq_ext.corpus.traits import comes_from
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Places

#: The classes whose ``__getitem__`` reads the same index of their ``dataset``.
_SAME_ROWS = {
    "AddTargetDataset",
    "AppendTokenDataset",
    "BaseWrapperDataset",
    "BucketPadLengthDataset",
    "DenoisingDataset",
    "LRUCacheDataset",
    "MaskTokensDataset",
    "MonolingualDataset",
    "OffsetTokensDataset",
    "PrependDataset",
    "PrependTokenDataset",
    "RandomCropDataset",
    "ReplaceDataset",
    "RollDataset",
    "StripTokenDataset",
    "TransformEosDataset",
    "TransformEosLangPairDataset",
    "TruncateDataset",
}


def stock_places(dataset: Any, rows: np.ndarray, uses: Uses) -> Places:
    """Return the places of some rows. Behind anyone else's code, no file is known."""
    found = _followed(dataset, rows, uses) if len(rows) else None
    return found or Places.of(None, rows + 1)


def _followed(dataset: Any, rows: np.ndarray, uses: Uses) -> Places | None:
    read = getattr(type(dataset), "__getitem__", None)
    if isinstance(dataset, DatasetView) and read is DatasetView.__getitem__:
        return None if dataset.has_own_rows else dataset.places(rows, Uses(uses.epoch))
    if read is None or not comes_from(read, "fairseq"):
        return None
    match read.__qualname__.partition(".")[0]:
        case name if name in _SAME_ROWS:
            return _followed(dataset.dataset, rows, uses)
        case "MMapIndexedDataset":
            return Places.of(f"{dataset._path}.bin", rows + 1)
        case "IndexedDataset" | "IndexedCachedDataset":
            return Places.of(f"{dataset.path}.bin", rows + 1)
        case "LanguagePairDataset":
            return _followed(dataset.src, rows, uses)
        case "NestedDictionaryDataset":
            # Its first field is the input, whatever the order of the keys.
            names = sorted(dataset.defn, key=lambda name: "net_input" not in name)
            each = (_followed(dataset.defn[name], rows, uses) for name in names)
            return next(filter(None, each), None)
        case "ConcatSentencesDataset":
            return _followed(dataset.datasets[0], rows, uses)
        case "TokenBlockDataset":
            first, _, last = dataset.block_to_dataset_index[rows].T.astype(np.int64)
            lines = _followed(dataset.dataset, ranges(first, last - first + 1), uses)
            return lines and lines.grouped(last - first + 1)
        case "ConcatDataset":
            return _concatenated(dataset, rows, uses)
    return None


def _concatenated(dataset: Any, rows: np.ndarray, uses: Uses) -> Places | None:
    found, order = [], []
    for number, at, own in by_part(np.array([0, *dataset.cumulative_sizes]), rows):
        size = dataset.real_sizes[number]  # A part may be repeated.
        if (places := _followed(dataset.datasets[number], own % size, uses)) is None:
            return None
        found.append(places)
        order.append(at)
    return Places.end_to_end(found).take(np.concatenate(order).argsort())
