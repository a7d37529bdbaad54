"""The file that gets a line for each line of a corpus, whole or from several shards."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Protocol

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.fingerprint import digest, hash_file
from fairseq_ext.cache.folder import CacheError
from fairseq_ext.cache.sharing import CacheMode, NotReadyError, cache_mode
from fairseq_ext.core.files import atomic_write


class Progress(Protocol):
    def __call__(self, share: float) -> object:
        """Note that this share of a section is done."""


def _note_written(path: Path) -> None:
    key = digest(str(path.resolve()), hash_file(path))
    cached_entry("outputs", key, lambda folder: (folder / "written").touch(), [path])


def is_earlier_output(path: Path) -> bool:
    """Say whether ``score`` or ``translate`` wrote a file, and nobody has edited it."""
    try:
        with cache_mode(CacheMode.LOOK):
            _note_written(path)
    except (NotReadyError, FileNotFoundError):
        return False
    return True


class Output:
    """Writes a shard's lines. The shard that ends last joins them all into ``dest``.

    Args:
        key: Differs for other models, data or flags, whose shards are never joined.
    """

    def __init__(self, dest: Path, shard: int, shards: int, key: str) -> None:
        self._dest, self._shards = dest, shards
        # Hidden, so that no glob of a recipe takes a part for a corpus.
        self._folder = dest.with_name(f".{dest.name}.shards")
        self._parts = [self._folder / f"{key}.{n}-of-{shards}" for n in range(shards)]
        #: Where this shard writes its lines.
        self.path = self._parts[shard] if shards > 1 else dest

    @property
    def is_shard_done(self) -> bool:
        return self._shards > 1 and self.path.exists()

    def finish(self) -> list[int]:
        """Make ``dest`` if every shard is done. Return those that are not."""
        if self._shards > 1:
            left = [n for n, part in enumerate(self._parts) if not part.exists()]
            if left and self.path.exists():
                return left
            # Two shards may end at once, and the other then removes the parts.
            with contextlib.suppress(FileNotFoundError):
                self._join()
        with contextlib.suppress(CacheError):
            _note_written(self._dest)
        return []

    def _join(self) -> None:
        with atomic_write(self._dest) as whole:
            for part in self._parts:
                with open(part, "rb") as lines:
                    shutil.copyfileobj(lines, whole)
        shutil.rmtree(self._folder, ignore_errors=True)
