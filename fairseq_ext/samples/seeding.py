"""Making code that uses the global random generators replayable."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def reseed(key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators."""
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)
    torch.default_generator.manual_seed(key)


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed the global generators within the block, and restore them afterwards."""
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    numpy_state: Any = np.random.get_state(legacy=False)
    reseed(key)
    try:
        yield
    finally:
        random.setstate(python_state)
        # NumPy reads the words one by one: from a list, 50 times as fast.
        inner = numpy_state["state"]
        if "key" in inner:
            inner["key"] = inner["key"].tolist()
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
