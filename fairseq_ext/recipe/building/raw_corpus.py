"""A corpus as it was read from its files, before any slice, filter or map."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import map_file
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.row_hashes import TextHashes
from fairseq_ext.formats.texts import Text


@dataclass(eq=False)
class Original:
    """The rows and the text of a node's files.

    Attributes:
        rows: A row for each line or record that was read.
        content: Returns a part for cache keys: a JSON value that changes with the rows.
        texts: For each field, the text that it was tokenised from, if there is any.
        unsampled: If ``sampling`` cut the rows, returns them as the tokenizer would.
        clips: For speech, each row's audio. ``rows`` then has only the transcripts.
    """

    rows: Corpus
    content: Callable[[], object]
    texts: Mapping[str, Sequence[Text]] = field(default_factory=dict)
    unsampled: Callable[[], Corpus] | None = None
    clips: Clips | None = None

    def cache_hashes(self, ignore: Sequence[str]) -> None:
        """Fill the cache with the hashes that cleaning will compare."""
        for texts in self.texts.values():
            TextHashes(texts, ignore)

    @cached_property
    def _content_key(self) -> str:
        return digest(self.content())

    def key(self, corpus: Corpus) -> str:
        """Return a cache key for those of the rows that are left in ``corpus``."""
        choices = [choice.rows_key for choice in corpus.rows]
        return digest(self._content_key, len(corpus), choices)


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
