"""Reading the lengths of other people's datasets, on whole arrays where possible."""

from __future__ import annotations

from typing import Any

import numpy as np
from fairseq.data import ConcatDataset, FairseqDataset, LanguagePairDataset
from fairseq.data.audio.raw_audio_dataset import RawAudioDataset
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset

from fairseq_ext.core.lengths import BARE, Lengths, evenly, join_lengths, longest

#: On so many rows, ``sizes`` is compared with ``num_tokens``.
_PROBES = 16


def declared_lengths(dataset: Any) -> Lengths | None:
    """Return the lengths that a dataset states, or None if they must be measured."""
    if not len(dataset):
        return None
    if isinstance(dataset, LanguagePairDataset) and (
        dataset.append_bos
        or dataset.append_eos_to_target
        or dataset.remove_eos_from_source
    ):
        return None  # These options change the rows and leave the sizes as they were.
    if type(dataset) is SpeechToTextDataset:
        return speech_lengths(dataset)
    if type(dataset) is ConcatDataset:
        return _concat_lengths(dataset)
    lengths = _from_arrays(dataset)
    if lengths is not None and _agrees(dataset, lengths):
        return lengths
    return _row_by_row(dataset)


def _named(sizes: np.ndarray) -> Lengths:
    """Name the columns of fairseq's ``sizes``."""
    if sizes.ndim == 1 or sizes.shape[1] == 1:
        return {BARE: sizes.reshape(-1)}
    names = ["source", "target", *map(str, range(2, sizes.shape[1]))]
    return dict(zip(names, sizes.T, strict=False))


def _from_arrays(dataset: Any) -> Lengths | None:
    """Read ``sizes``, in any of the shapes that fairseq's datasets give it."""
    if isinstance(dataset, LanguagePairDataset):
        sides = {"source": dataset.src_sizes, "target": dataset.tgt_sizes}
        return {side: np.asarray(s) for side, s in sides.items() if s is not None}
    try:
        sizes = dataset.sizes
    except (AttributeError, NotImplementedError):
        return None
    is_list = isinstance(sizes, list | tuple) and len(sizes) > 0
    if is_list and isinstance(sizes[0], np.ndarray) and len(sizes[0]) == len(dataset):
        sizes = np.stack(sizes, axis=1)  # One array a field, as in nested datasets.
    # A copy: MMapIndexedDataset unmaps its sizes when it is collected.
    sizes = np.array(sizes)
    if sizes.ndim not in (1, 2) or len(sizes) != len(dataset):
        return None
    if sizes.dtype.kind not in "iuf":
        return None
    sizes = np.ceil(sizes).astype(np.int64)
    if isinstance(dataset, RawAudioDataset) and not dataset.pad:
        sizes = np.minimum(sizes, dataset.max_sample_size)
    return _named(sizes)


def _ask(dataset: Any, hook: str, index: int) -> Any:
    """Call ``size`` or ``num_tokens``. Return None if the dataset lacks it."""
    if not isinstance(dataset, FairseqDataset) and not hasattr(dataset, "num_tokens"):
        return None
    try:
        return getattr(dataset, hook)(index)
    except (AttributeError, NotImplementedError):
        return None


def _agrees(dataset: Any, lengths: Lengths) -> bool:
    """Say whether ``num_tokens`` agrees with ``lengths``, on a few rows."""
    rows = evenly(len(dataset), _PROBES)
    expected = longest({field: column[rows] for field, column in lengths.items()})
    asked = [_ask(dataset, "num_tokens", row) for row in rows.tolist()]
    return all(a is None or a == e for a, e in zip(asked, expected, strict=True))


def _row_by_row(dataset: Any) -> Lengths | None:
    lengths: Lengths = {}
    rows = range(len(dataset))
    if isinstance(_ask(dataset, "size", 0), int | np.integer | tuple | list):
        lengths = _named(np.array([dataset.size(row) for row in rows], np.int64))
    if _ask(dataset, "num_tokens", 0) is not None:
        costs = np.array([dataset.num_tokens(row) for row in rows], np.int64)
        if not lengths:
            return {BARE: costs}
        if (costs > longest(lengths)).any():
            lengths["num_tokens"] = costs
    return lengths or None


def _concat_lengths(dataset: ConcatDataset) -> Lengths | None:
    parts = []
    sizes = np.diff([0, *dataset.cumulative_sizes])
    for member, size in zip(dataset.datasets, sizes, strict=True):
        if size:
            lengths = declared_lengths(member)
            if lengths is None:
                return None
            parts.append({f: np.resize(column, size) for f, column in lengths.items()})
    return join_lengths(parts)


def speech_lengths(dataset: SpeechToTextDataset) -> Lengths:
    """The text is not called ``target`` here, so that token shares count frames."""
    cfg = dataset.cfg
    added = (
        getattr(dataset, "append_eos", True)
        + cfg.prepend_tgt_lang_tag
        + 2 * getattr(cfg, "prepend_bos_and_append_tgt_lang_tag", False)
    )
    return {
        "frames": np.asarray(dataset.n_frames, np.int64) // dataset.n_frames_per_step,
        "text": np.asarray(dataset.tgt_lens, np.int64) + added,
    }
