"""Dealing with what stock loaders return, and with what they raise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from fairseq.data import BaseWrapperDataset, FairseqDataset


def has_own_batches(dataset: Any) -> bool:
    """Say whether a dataset forms batches in a way that lengths alone do not tell."""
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
