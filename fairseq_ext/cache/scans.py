"""What a user's function said of every row, kept so that a later start need not ask."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.cache.folder import CacheError
from fairseq_ext.cache.sharing import CacheMode, NotReadyError, cache_mode

# Raise this whenever the same keys would stand for other samples, or other lengths.
SCANS_VERSION = 1

#: Arrays of integers, of one length, by name.
Found = dict[str, np.ndarray]


def cached_scan(key: Callable[[], str | None], scan: Callable[[], Found]) -> Found:
    """Return ``scan()``, from the cache if it has been run under the same key.

    A function that remembers rows changes its own key, and a tensor's own methods can
    draw only from torch's generator. So a result is kept only if the scan has changed
    neither, and skipping it then has no effect on any later scan.
    """
    before = key()
    if before is None:
        return scan()
    name = digest(SCANS_VERSION, torch.__version__, before)
    found: Found = {}

    def write(folder: Path) -> None:
        (folder / "names.json").write_text(json.dumps(list(found)))
        np.save(folder / "values.npy", np.stack(list(found.values())))

    with contextlib.suppress(NotReadyError, CacheError), cache_mode(CacheMode.LOOK):
        entry = cached_entry("scans", name, write)
        names = json.loads((entry / "names.json").read_text())
        return dict(zip(names, np.load(entry / "values.npy"), strict=True))
    # The scan holds no lock, or ranks would take turns at one that is never kept.
    generator = torch.get_rng_state()
    found.update(scan())
    if key() == before and torch.equal(generator, torch.get_rng_state()):
        with contextlib.suppress(CacheError), cache_mode(CacheMode.WAIT):
            cached_entry("scans", name, write)
    return found
