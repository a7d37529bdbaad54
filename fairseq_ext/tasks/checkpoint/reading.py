"""Reading a checkpoint's file, with torch's check that it holds only plain data."""

from __future__ import annotations

import errno
import pickle
import re
from pathlib import Path
from typing import Any

import torch


def read_checkpoint(path: Path, if_damaged: str) -> Any:
    """Return what a file holds. ``if_damaged`` is the message for an unreadable one."""
    try:
        return torch.load(path, map_location="cpu")
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        UnicodeDecodeError,
        OSError,
    ) as error:
        # In a truncated archive torch may seek to before the start, which is EINVAL.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        if unknown := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{path} holds a {unknown[1]}, and torch loads only plain data. If you "
                "trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
            ) from error
        raise ValueError(if_damaged) from error
