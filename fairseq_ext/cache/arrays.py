"""Large arrays that are kept in the cache, so that workers are sent only a path."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np

from fairseq_ext.cache.entries import entry_holding
from fairseq_ext.cache.folder import CacheError
from fairseq_ext.core.files import map_file

# A larger array goes to the cache when it is pickled.
_MAX_PICKLED_BYTES = 512
# A larger array goes to the cache at once.
_MAX_PRIVATE_BYTES = 1 << 20

#: The array itself, or its file, dtype and shape.
_State = tuple[np.ndarray] | tuple[Path, str, tuple[int, ...]]


class StoredArray:
    """An array that moves to the cache when it is large, and then pickles as a path.

    Ranks and workers on one machine share its pages. Give ``keep=False`` for an array
    that serves only one epoch, or the cache would grow with every epoch. If the
    cache is read-only, each process keeps its own copy.
    """

    def __init__(self, array: np.ndarray, *, keep: bool = True) -> None:
        self.array = np.ascontiguousarray(array)
        self._path: Path | None = None
        self._keep = keep
        if keep and self.array.nbytes > _MAX_PRIVATE_BYTES:
            self._store()

    def _store(self) -> None:
        array = self.array
        key = hashlib.sha256(array.data).hexdigest()[:32]
        try:
            entry = entry_holding("arrays", key, {"array": array.data})
        except CacheError:
            self._keep = False
        else:
            self._map(entry / "array", array.dtype.str, array.shape)

    def _map(self, path: Path, dtype: str, shape: tuple[int, ...]) -> None:
        self._path, self.array = path, map_file(path).view(dtype).reshape(shape)

    def __getstate__(self) -> _State:
        is_large = self.array.nbytes > _MAX_PICKLED_BYTES
        if self._keep and is_large and not (self._path and self._path.exists()):
            self._store()
        if self._keep and self._path:
            return self._path, self.array.dtype.str, self.array.shape
        return (self.array,)

    def __setstate__(self, state: _State) -> None:
        if len(state) == 1:
            self.array, self._path, self._keep = state[0], None, False
        else:
            self._keep = True
            self._map(*state)
