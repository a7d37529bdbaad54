"""Inspecting stock tasks, and the datasets that their loaders return."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import utils
from fairseq.data import BaseWrapperDataset, Dictionary, FairseqDataset, data_utils

from fairseq_ext.core.ragged import Ragged
from fairseq_ext.core.watch import note_mapped
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.samples.rows import Samples, as_rows, token_column


def dictionaries_of(task: Any) -> dict[str, Dictionary]:
    """Return those of a task's ``source`` and ``target`` dictionaries that it has."""
    found = {}
    for side in ("source", "target"):
        try:
            dictionary = getattr(task, f"{side}_dictionary")
        except (NotImplementedError, AttributeError):
            continue
        if isinstance(dictionary, Dictionary):
            found[side] = dictionary
    return found


def folder_dictionary(cfg: Any) -> Dictionary:
    """Read the data folder's ``dict.txt`` with our reader, not fairseq's."""
    return load_dictionary(Path(utils.split_paths(cfg.data)[0]) / "dict.txt")


def has_own_batches(dataset: Any) -> bool:
    """Say whether a dataset forms its batches by more than the lengths of rows."""
    if not has_plain_sizes(dataset):
        return True
    part = dataset
    while (
        getattr(type(part), "batch_by_size", None) is BaseWrapperDataset.batch_by_size
    ):
        part = part.dataset
    method = getattr(type(part), "batch_by_size", FairseqDataset.batch_by_size)
    if method is not FairseqDataset.batch_by_size or not len(dataset):
        return True
    try:
        size, shapes = dataset.size(0), dataset.get_batch_shapes()
    except (AttributeError, NotImplementedError):
        return True
    return shapes is not None or not isinstance(size, int | np.integer | tuple)


def has_plain_sizes(dataset: Any) -> bool:
    """Say whether each row has one size, unlike those of a round-robin dataset."""
    try:
        return not len(dataset) or not isinstance(dataset.size(0), dict)
    except (AttributeError, NotImplementedError):
        return True  # It has no sizes, and may need none.
    except (AssertionError, TypeError):  # Its rows exist only after ordered_indices.
        return False


def samples_for_itself(dataset: Any) -> bool:
    """Say whether a dataset's order repeats some rows, or leaves some out."""
    with data_utils.numpy_seed(0):
        dataset.set_epoch(1)
        order = dataset.ordered_indices()
    return not np.array_equal(np.sort(order), np.arange(len(dataset)))


def note_stock_files(options: Any, split: str) -> None:
    """Register the files that a stock loader may have mapped, to notice overwrites."""
    folders = getattr(options, "data", None)
    # In a list of shards, the later ones may still be being written.
    if isinstance(folders, str) and os.pathsep not in folders:
        name = glob.escape(split)
        for pattern in (f"{name}.", f"{name}[0-9].", f"input[0-9]/{name}."):
            for path in Path(folders).glob(f"{pattern}*"):
                if path.suffix in (".bin", ".idx") and path.is_file():
                    note_mapped(path)


@contextlib.contextmanager
def with_install_hint() -> Iterator[None]:
    """Give the install command for an audio library that turns out to be missing."""
    try:
        yield
    except ImportError as error:
        for package in ("soundfile", "torchaudio"):
            if package in str(error):
                raise ImportError(
                    f"{error}. This audio needs {package}: pip install {package}"
                ) from error
        raise


def token_fields(
    samples: Samples, fields: Sequence[str]
) -> Iterator[tuple[str, Ragged]]:
    """Yield those of the named fields that hold tokens in these samples."""
    if len(samples) and hasattr(samples[0], "__dataclass_fields__"):
        samples = [vars(sample) for sample in samples]
    rows = as_rows(samples)
    for field in (name for name in fields if name in rows.columns):
        try:
            yield field, token_column(rows, field)
        except (ValueError, TypeError):  # Audio, or a target that is absent.
            continue
