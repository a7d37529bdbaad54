"""Dealing with what stock loaders return, and with what they raise."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import utils
from fairseq.data import BaseWrapperDataset, Dictionary, FairseqDataset, data_utils

from fairseq_ext.core.watch import note_mapped
from fairseq_ext.formats.dictionary import load_dictionary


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
    """Say whether a dataset forms batches in a way that lengths alone do not tell."""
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
    """Say whether a row is one sample from the start, unlike in a round robin."""
    try:
        return not len(dataset) or not isinstance(dataset.size(0), dict)
    except (AttributeError, NotImplementedError):
        return True  # It has no sizes, and may need none.
    except (AssertionError, TypeError):  # Its rows exist only once it has been ordered.
        return False


def samples_for_itself(dataset: Any) -> bool:
    """Say whether a dataset's order repeats some rows, or leaves some out."""
    with data_utils.numpy_seed(0):
        dataset.set_epoch(1)
        order = dataset.ordered_indices()
    return not np.array_equal(np.sort(order), np.arange(len(dataset)))


def note_stock_files(options: Any, split: str) -> None:
    """Watch the files that a stock loader may have mapped for a split."""
    folders = getattr(options, "data", None)
    # Of a list of folders, those still to come may well be in the making.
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
