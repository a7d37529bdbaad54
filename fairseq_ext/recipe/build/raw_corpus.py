"""A corpus as it was read from its files, before any slice, filter or map."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import map_file
from fairseq_ext.core.lengths import blocks
from fairseq_ext.corpus.contract import Drop
from fairseq_ext.corpus.routed import RowWise, Wrapper
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.row_hashes import TextHashes
from fairseq_ext.formats.texts import Text


@dataclass(eq=False)
class Original:
    """The rows and the text of a node's files.

    Attributes:
        rows: A row for each line or record that was read.
        content: Returns a part for cache keys: a JSON value that changes with the rows.
        texts: For each field, the text that it was tokenised from, if there is any.
    """

    rows: DatasetView
    content: Callable[[], object]
    texts: Mapping[str, Sequence[Text]] = field(default_factory=dict)

    def cache_hashes(self, ignore: Sequence[str]) -> None:
        """Fill the cache with the hashes that cleaning will compare."""
        for texts in self.texts.values():
            TextHashes(texts, ignore)

    def key(self, view: DatasetView) -> str:
        """Return a cache key for those of the rows that are left in ``view``."""
        numbers, below = hashlib.sha256(), view
        while isinstance(below, RowWise):
            below = below.inner
        if isinstance(below, Wrapper):  # It may leave out or reorder rows.
            for rows in blocks(0, len(view)):
                numbers.update(original_rows(view, rows).tobytes())
        return digest(self.content(), len(view), numbers.hexdigest())


def original_rows(view: DatasetView, rows: np.ndarray) -> np.ndarray:
    """Return the rows' numbers before the corpus's slices, filters and maps."""
    while isinstance(view, Wrapper):
        view, rows = view.inner, view.route(rows, 1)[1]
    return rows


def cached_integers(
    key: str | None, compute: Callable[[], np.ndarray], sources: Sequence[Path]
) -> np.ndarray:
    """Return a flat int64 array, which is cached unless ``key`` is None."""
    if key is None:
        return compute()

    def build(folder: Path) -> None:
        (folder / "rows").write_bytes(np.ascontiguousarray(compute(), "<i8").data)

    entry = cached_entry("selections", key, build, sources)
    return map_file(entry / "rows").view("<i8")


class Unread(RowWise):
    """Counts the rows that were dropped from a table before they were tokenised."""

    def __init__(self, inner: DatasetView, drops: Sequence[Drop]) -> None:
        super().__init__(inner)
        self._unread = [(0, drop) for drop in drops]

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        return [*self._unread, *super().corpus_drops(epoch)]
