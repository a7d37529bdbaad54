"""Records as documents, for the tasks that cut running text into blocks.

A record is tokenised as one row, with end-of-sentence after each of its lines, so
that slices and filters take or leave it whole. Only then does it become what those
tasks expect: its lines, and a blank line after them.
"""

from __future__ import annotations

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.lengths import Lengths, blocks, longest
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.datasets.traits import Traits
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.recipe.build.raw_corpus import cached_integers
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.recipe.nodes import RecordsNode
from fairseq_ext.samples.rows import Rows, as_rows, token_column

_SCANNED_TOKENS = 1 << 21


def as_lines(corpus: Corpus, schema: Schema) -> DatasetView:
    """Return the lines of a corpus of records: itself, if each is just a line."""
    rows, original = corpus.rows, corpus.original
    if not corpus.has_documents or original is None:
        return rows
    is_marked = (
        schema.break_mode == "complete_doc"
        or (isinstance(corpus.node, RecordsNode) and corpus.node.documents)
        or any(text.has_line_breaks for text in original.texts["source"])
    )
    lengths = [longest(rows.max_lengths(part)) for part in blocks(0, len(rows))]
    most = max((int(part.max()) for part in lengths), default=0)
    limit = schema.longest_line or most
    if not lengths or not (is_marked or most > limit):
        return rows
    # Where each line is a block, a blank one would be a block of nothing.
    has_gaps = bool(is_marked) and schema.break_mode != "eos"
    eos = schema.dictionary("source").eos()

    def scan() -> np.ndarray:
        steps = blocks(0, len(rows), max(1, _SCANNED_TOKENS // most))
        return np.concatenate([_cut(rows, p, eos, limit, has_gaps) for p in steps])

    key = None if corpus.is_mapped else digest(original.key(rows), limit, has_gaps)
    return _Lines(rows, cached_integers(key, scan, corpus.files).reshape(-1, 3))


def _cut(
    view: DatasetView, records: np.ndarray, eos: int, limit: int, has_gaps: bool
) -> np.ndarray:
    """Return each line's record, its start in that record, and its length."""
    tokens = token_column(as_rows(view.fetch(records, 1)), "source")
    offsets = offsets_of(tokens.lengths)
    bounds = np.union1d(np.flatnonzero(tokens.flat() == eos) + 1, offsets)
    # A line beyond the limit is cut into as many pieces as it takes.
    pieces = (np.diff(bounds) + limit - 1) // limit
    starts = bounds[:-1].repeat(pieces) + limit * ranges(0 * pieces, pieces)
    owners = offsets.searchsorted(starts, "right") - 1
    lengths = np.diff(starts, append=offsets[-1])
    lines = np.column_stack([records[owners], starts - offsets[owners], lengths])
    if not has_gaps:
        return lines
    # The blank line after a record is its last token, end-of-sentence, once more.
    gaps = np.column_stack([records, tokens.lengths - 1, np.ones_like(records)])
    return np.insert(lines, starts.searchsorted(offsets[1:]), gaps, axis=0)


class _Lines(DatasetView):
    own_traits = Traits()

    def __init__(self, records: DatasetView, table: np.ndarray) -> None:
        self.children, self._table = (records,), StoredArray(table)

    def __len__(self) -> int:
        return len(self._table.array)

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {"source": self._table.array[indices, 2]}

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        owners, skipped, lengths = self._table.array[indices].T
        records, places = np.unique(owners, return_inverse=True)
        tokens = token_column(as_rows(self.children[0].fetch(records, epoch)), "source")
        return Rows(
            {"source": Ragged(tokens.data, lengths, tokens.starts[places] + skipped)}
        )

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        return [(0, np.unique(self._table.array[indices, 0]))]

    def locate(self, index: int, epoch: int) -> str:
        return str(self.children[0].locate(int(self._table.array[index, 0]), epoch))
