"""The output of ``fairseq-preprocess``, as a source of rows."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.file_digests import file_digest
from fairseq_ext.cache.fingerprint import digest, hash_array
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.core.watch import Watch
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.rows import Rows


class _WatchedFile(IndexedFile):
    """Knows its files as they were when it mapped them, which a copy does anew."""

    def __init__(self, prefix: PathLike) -> None:
        self.watch = Watch()
        with self.watch.collecting():
            super().__init__(prefix)


class BinarizedDataset(DatasetView):
    """One ``.bin``/``.idx`` pair. Each row is an int64 tensor of token ids.

    The files are mapped, not read: it opens at once at any size, holds no file
    descriptor and pickles as a path. A truncated file is an error here.

    Args:
        path: The files' common prefix, such as ``data-bin/train.de-en.de``.
        remap: For each id in the file, the id to give instead.
    """

    own_traits = Traits()
    row_methods = ("fetch", "lengths")

    def __init__(self, path: PathLike, *, remap: np.ndarray | None = None) -> None:
        prefix, suffix = os.path.splitext(path)
        self.file = _WatchedFile(prefix if suffix in (".bin", ".idx") else path)
        self._tokens = TokenFiles([self.file])
        self._remap = None if remap is None else StoredArray(np.asarray(remap, "u4"))

    def token_files(self) -> dict[str, TokenFiles] | None:
        return {BARE: self._tokens} if self._remap is None else None

    def __len__(self) -> int:
        return len(self.file)

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {BARE: self.file.lengths(indices)}

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        tokens = self._tokens.read(indices)
        if self._remap is not None:
            tokens = Ragged(self._remap.array.take(tokens.flat()), tokens.lengths)
        return Rows.of(tokens)

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return Places.of(f"{self.file.prefix}.bin", indices + 1)

    def locate(self, index: int, epoch: int) -> str:
        return f"line {index + 1} of {self.file.prefix}"

    def samples_key(self) -> str | None:
        watch = self.file.watch
        try:
            hashes = [file_digest(Path(path)) for path in watch.stamps]
            # They are hashed by name, so they must still be the files that are mapped.
            is_mapped = watch.is_unchanged()
        except OSError:
            return None
        remap = None if self._remap is None else hash_array(self._remap.array)
        return digest("binarized", hashes, remap) if is_mapped else None

    def check_files(self, start_method: str | None = None) -> None:
        self.file.watch.check(start_method)

    def checksum(self, epoch: int) -> str:
        return f"{len(self)}:{self._tokens.checksum:x}"
