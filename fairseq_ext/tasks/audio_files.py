"""Checking a folder's audio before training."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

_CHECKED_FILES = 32


def spread(rows: int) -> list[int]:
    """Return a few row numbers from all over a corpus."""
    return [int(row) for row in np.linspace(0, rows - 1, min(rows, _CHECKED_FILES))]


def check_sample_rate(paths: Sequence[str], expected: int) -> None:
    """Read some files' headers. fairseq would fail at the first batch that has one."""
    for path in (paths[row] for row in spread(len(paths))):
        if os.path.isfile(path) and not path.endswith(".npy"):
            import soundfile

            rate = soundfile.info(path).samplerate
            if rate != expected:
                raise ValueError(
                    f"{path} has a sample rate of {rate}, but the task's is "
                    f"{expected}. Resample the folder"
                )
