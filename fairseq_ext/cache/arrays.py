"""Arrays that stay out of a worker's pickle."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_ext.cache.folder import built_once
from fairseq_ext.core.files import map_file

_PICKLED_BYTES = 512
_PRIVATE_BYTES = 1 << 20


class StoredArray:
    """An array that moves to the cache when it is large, and then pickles as a path.

    Ranks and workers on one machine share its pages. An array that serves one epoch
    only should not ``keep``: the cache would grow with every epoch.
    """

    def __init__(self, array: np.ndarray, *, keep: bool = True) -> None:
        self.array = np.ascontiguousarray(array)
        self._path: Path | None = None
        self._keep = keep
        if keep and self.array.nbytes > _PRIVATE_BYTES:
            self._store()

    def _store(self) -> None:
        array = self.array
        key = hashlib.sha256(array.data).hexdigest()[:32]
        entry = built_once(
            "arrays", key, lambda folder: (folder / "array").write_bytes(array.data)
        )
        self.__setstate__((entry / "array", array.dtype.str, array.shape))

    def __getstate__(self) -> Any:
        if not self._keep or self.array.nbytes <= _PICKLED_BYTES:
            return (self.array,)
        if self._path is None or not self._path.exists():
            self._store()
        return self._path, self.array.dtype.str, self.array.shape

    def __setstate__(self, state: Any) -> None:
        self._keep = len(state) > 1
        if len(state) == 1:
            self.array, self._path = state[0], None
        else:
            self._path, dtype, shape = state
            self.array = map_file(state[0]).view(dtype).reshape(shape)
