"""Making code that uses the global random generators replayable."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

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
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    reseed(key)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
