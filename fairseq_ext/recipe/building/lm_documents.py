"""Records as documents, for the tasks that split running text into blocks.

A record is tokenised as one row, with end-of-sentence after each of its lines, so
that slices and filters take or leave it whole. After that it is turned into the form
that those tasks expect: a row for each of its lines, then a blank line.

A tokenizer that writes line breaks leaves a record one line, with one end-of-sentence.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.lengths import Lengths, blocks, longest
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Places
from fairseq_ext.recipe.building.raw_corpus import cached_integers
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.recipe.building.tokenizing import first_lines
from fairseq_ext.recipe.nodes import RecordsNode
from fairseq_ext.samples.rows import Rows, as_rows, token_column

_SCANNED_TOKENS = 1 << 21


def as_lines(corpus: RecipeCorpus, schema: Schema) -> Corpus:
    """Return a row for each line of a corpus's documents; other corpora as they are."""
    rows, original = corpus.rows, corpus.original
    if not corpus.has_documents or original is None:
        return rows
    are_documents = (
        schema.break_mode == "complete_doc"
        or (isinstance(corpus.node, RecordsNode) and corpus.node.documents)
        or any(text.has_line_breaks for text in original.texts["source"])
    )
    lengths = [longest(rows.max_lengths(part)) for part in blocks(0, len(rows))]
    longest_row = max((int(part.max()) for part in lengths), default=0)
    limit = schema.longest_line or longest_row
    if not lengths or not (are_documents or longest_row > limit):
        return rows
    # In the mode `eos` each line is a block, so a blank line would be an empty block.
    adds_blanks = bool(are_documents) and schema.break_mode != "eos"
    if adds_blanks and schema.break_mode != "complete_doc":
        # That mode takes the blank line for a boundary. Any other would train on it.
        sample = partial(first_lines, original.texts["source"])
        tokenizer = schema.tokenizers.choose(corpus.node, "source", None, sample)
        adds_blanks = not tokenizer.writes_white_space
    eos = schema.dictionary("source").eos()

    def scan() -> np.ndarray:
        steps = blocks(0, len(rows), max(1, _SCANNED_TOKENS // longest_row))
        return np.concatenate(
            [_line_spans(rows, p, eos, limit, adds_blanks) for p in steps]
        )

    is_changed = corpus.maps or corpus.node.augment
    key = None if is_changed else digest(original.key(rows), limit, adds_blanks)
    spans = cached_integers(key, scan, corpus.files).reshape(-1, 3)
    return Corpus(_Lines(rows, spans))


def in_pieces(
    rows: DatasetView, limit: int, eos: int | None
) -> tuple[DatasetView, np.ndarray]:
    """Cut rows at ``limit`` tokens and after any ``eos``. Give each piece's row too."""
    spans = _line_spans(rows, np.arange(len(rows)), eos, limit, adds_blanks=False)
    return _Lines(rows, spans, keep=False), spans[:, 0]


def _line_spans(
    view: DatasetView,
    records: np.ndarray,
    eos: int | None,
    limit: int,
    adds_blanks: bool,
) -> np.ndarray:
    """Return each line's record, its start in that record, and its length."""
    tokens = token_column(as_rows(view.fetch(records, 1)), "source")
    offsets = offsets_of(tokens.lengths)
    bounds = offsets
    if eos is not None:
        bounds = np.union1d(np.flatnonzero(tokens.flat() == eos) + 1, offsets)
    # A line beyond the limit is split into as many pieces as it takes.
    pieces = (np.diff(bounds) + limit - 1) // limit
    starts = bounds[:-1].repeat(pieces) + limit * ranges(np.zeros_like(pieces), pieces)
    owners = offsets.searchsorted(starts, "right") - 1
    lengths = np.diff(starts, append=offsets[-1])
    lines = np.column_stack([records[owners], starts - offsets[owners], lengths])
    if not adds_blanks:
        return lines
    # A blank line is one end-of-sentence, so it reuses the record's last token.
    blanks = np.column_stack([records, tokens.lengths - 1, np.ones_like(records)])
    return np.insert(lines, starts.searchsorted(offsets[1:]), blanks, axis=0)


class _Lines(DatasetView):
    """The lines of ``records``, given each line's record, start and length."""

    own_traits = Traits()

    def __init__(
        self, records: DatasetView, table: np.ndarray, *, keep: bool = True
    ) -> None:
        self.children, self._table = (records,), StoredArray(table, keep=keep)

    def __len__(self) -> int:
        return len(self._table.array)

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {"source": self._table.array[indices, 2]}

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        return self.fetch_uses(indices, Uses(epoch))

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Rows:
        owners, skipped, lengths = self._table.array[indices].T
        # Each use of a record is fetched once, however many of its lines are wanted.
        numbers = uses.numbered(owners, len(self.children[0]))
        _, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
        records = self.children[0].fetch_uses(owners[firsts], uses.take(firsts))
        tokens = token_column(as_rows(records), "source")
        return Rows(
            {"source": Ragged(tokens.data, lengths, tokens.starts[places] + skipped)}
        )

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        return [(0, np.unique(self._table.array[indices, 0]))]

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return self.children[0].places(self._table.array[indices, 0], uses)

    def locate(self, index: int, epoch: int) -> str:
        return str(self.children[0].locate(int(self._table.array[index, 0]), epoch))
