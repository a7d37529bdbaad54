"""Lines of tokens, joined and divided into blocks for a language model."""

from __future__ import annotations

import numpy as np
from fairseq.data.token_block_utils_fast import _get_slice_indices_fast

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.lengths import Lengths, blocks, counted
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.rows import Rows, as_rows, token_column


class BlockDataset(DatasetView):
    """The blocks of fairseq's ``TokenBlockDataset``, as ``source`` and ``target``.

    Where fairseq leaves a block longer than ``limit``, to be dropped later, it is split
    into several here. ``lines`` has one field of tokens, whose lengths never change.
    """

    own_traits = Traits()

    def __init__(
        self, lines: DatasetView, *, size: int, limit: int, break_mode: str, eos: int
    ) -> None:
        self._lines, self._eos, self.children = lines, eos, [lines]
        lengths = np.empty(len(lines), np.int64)
        for rows in blocks(0, len(lines)):
            lengths[rows] = counted(lines.max_lengths(rows))
        if lines.traits.lengths_vary:
            raise ValueError(
                "blocks are cut once, so the lengths of the lines may not change by "
                "epoch. Remove `word_dropout`, `sampling` or the measured map"
            )
        spans = np.empty((0, 2), np.int64)
        if lengths.sum() and (break_mode != "complete_doc" or lengths.max() > 1):
            spans = _get_slice_indices_fast(lengths, break_mode, size, 1)
        # A span over the limit becomes several blocks, `limit` tokens apart.
        begins, ends = spans.T
        pieces = (ends - begins + limit - 1) // limit
        place_in_span = ranges(np.zeros_like(pieces), pieces)
        starts = begins.repeat(pieces) + limit * place_in_span
        stops = np.minimum(starts + limit, ends.repeat(pieces))
        offsets = offsets_of(lengths)
        first = offsets.searchsorted(starts, "right") - 1
        last = offsets.searchsorted(stops - 1, "right") - 1
        # For each block: its first line, its lines, the tokens skipped, its length.
        table = [first, last - first + 1, starts - offsets[first], stops - starts]
        self._table = StoredArray(np.stack(table))

    def __len__(self) -> int:
        return int(self._table.array.shape[1])

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {"target": self._table.array[3].take(indices)}

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        return self.fetch_uses(indices, Uses(epoch))

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Rows:
        first, counts, skipped, lengths = self._table.array.take(indices, axis=1)
        numbers = ranges(first, counts)
        owners = np.arange(len(indices)).repeat(counts)
        samples = self._lines.fetch_uses(numbers, uses.take(owners))
        lines = token_column(as_rows(samples), "source").holding(self._eos)
        if not np.array_equal(lines.lengths, counted(self._lines.max_lengths(numbers))):
            raise ValueError(
                "a map changed the lengths of lines after the blocks were cut. Declare "
                "its `lengths` as measure"
            )
        starts = lines.starts[offsets_of(counts)[:-1]] + skipped
        target = Ragged(lines.data, lengths, starts).packed()
        # The source is the target moved one place right. It begins with the token
        # before the block, which at the start of a line is </s>.
        source = Ragged(np.roll(target.data, 1), lengths)
        before = lines.data.take(starts - 1, mode="clip")
        source.data[source.starts] = np.where(skipped, before, self._eos)
        return Rows({"source": source, "target": target})

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        return [(0, ranges(*self._table.array[:2, indices]))]

    def locate(self, index: int, epoch: int) -> str:
        line = int(self._table.array[0, index])
        return f"the block from {self._lines.locate(line, epoch)}"
