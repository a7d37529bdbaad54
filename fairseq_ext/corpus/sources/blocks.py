"""Lines of tokens, joined and divided into blocks, as by ``TokenBlockDataset``."""

from __future__ import annotations

import numpy as np
from fairseq.data.token_block_utils_fast import _get_slice_indices_fast

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.lengths import Lengths, blocks, counted
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.rows import Rows, as_rows, token_column


def line_lengths(lines: DatasetView) -> np.ndarray:
    """Return the length of every line. It is an error if they change by epoch."""
    lengths = np.empty(len(lines), np.int64)
    for rows in blocks(0, len(lines)):
        lengths[rows] = counted(lines.max_lengths(rows))
    if lines.traits.lengths_vary:
        raise ValueError(
            "blocks are cut once, so the lengths of the lines may not change by "
            "epoch. Remove `word_dropout`, `sampling` or the measured map"
        )
    return lengths


def block_spans(
    lengths: np.ndarray, size: int, break_mode: str, blank: int = 1
) -> np.ndarray:
    """Return the start and the stop of fairseq's blocks, among the lines' tokens.

    ``blank`` is the length of the lines at which ``complete_doc`` ends a document.
    """
    # That mode keeps no block of one token, and fairseq fails if it is left with none.
    is_empty = break_mode == "complete_doc" and lengths[lengths != blank].sum() < 2
    if is_empty or not lengths.sum():
        return np.empty((0, 2), np.int64)
    spans: np.ndarray = _get_slice_indices_fast(lengths, break_mode, size, blank)
    return spans


def _table(lengths: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return each block's first line, its lines, the tokens skipped, and its length."""
    offsets = offsets_of(lengths)
    first = offsets.searchsorted(starts, "right") - 1
    last = offsets.searchsorted(stops - 1, "right") - 1
    return np.stack([first, last - first + 1, starts - offsets[first], stops - starts])


class _Blocks(DatasetView):
    """Stretches of ``lines``, which has one field of tokens, of fixed lengths."""

    own_traits = Traits()

    def __init__(self, lines: DatasetView, table: np.ndarray) -> None:
        self._lines, self.children, self._table = lines, [lines], StoredArray(table)

    def __len__(self) -> int:
        return int(self._table.array.shape[1])

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        return self.fetch_uses(indices, Uses(epoch))

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Rows:
        raise NotImplementedError

    def _widened(
        self, indices: np.ndarray, uses: Uses, after: int, greatest: int
    ) -> Ragged:
        """Copy some blocks, each with the token before it and ``after`` tokens more.

        The caller overwrites those, with ids up to ``greatest``.
        """
        first, counts, skipped, lengths = self._table.array.take(indices, axis=1)
        numbers = ranges(first, counts)
        owners = np.arange(len(indices)).repeat(counts)
        samples = self._lines.fetch_uses(numbers, uses.take(owners))
        lines = token_column(as_rows(samples), "source")
        if not np.array_equal(lines.lengths, counted(self._lines.max_lengths(numbers))):
            raise ValueError(
                "a map changed the lengths of lines after the blocks were cut. Declare "
                "its `lengths` as measure"
            )
        starts, sizes = lines.starts.astype(np.int64), lines.lengths.astype(np.int64)
        bounds, widths = offsets_of(counts), lengths + 1 + after
        starts[bounds[:-1]] += skipped - 1
        sizes[bounds[:-1]] -= skipped - 1
        sizes[bounds[1:] - 1] += widths - np.diff(offsets_of(sizes)[bounds])
        data = lines.data if len(lines.data) else np.zeros(1, lines.data.dtype)
        tokens = data.take(ranges(starts, sizes), mode="clip")
        return Ragged(tokens, widths).holding(greatest)

    def needs(self, indices: np.ndarray, epoch: int) -> list[tuple[int, np.ndarray]]:
        return [(0, ranges(*self._table.array[:2, indices]))]

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        first, counts = self._table.array[:2, indices]
        theirs = uses.take(np.arange(len(indices)).repeat(counts))
        return self._lines.places(ranges(first, counts), theirs).grouped(counts)

    def locate(self, index: int, epoch: int) -> str:
        line = int(self._table.array[0, index])
        return f"the block from {self._lines.locate(line, epoch)}"


class BlockDataset(_Blocks):
    """The blocks of a language model, as ``source`` and ``target``.

    Where fairseq leaves a block longer than ``limit``, to be dropped later, it is split
    into several here.
    """

    def __init__(
        self, lines: DatasetView, *, size: int, limit: int, break_mode: str, eos: int
    ) -> None:
        lengths, self._eos = line_lengths(lines), eos
        # A span over the limit becomes several blocks, `limit` tokens apart.
        begins, ends = block_spans(lengths, size, break_mode).T
        pieces = (ends - begins + limit - 1) // limit
        place_in_span = ranges(np.zeros_like(pieces), pieces)
        starts = begins.repeat(pieces) + limit * place_in_span
        stops = np.minimum(starts + limit, ends.repeat(pieces))
        super().__init__(lines, _table(lengths, starts, stops))

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {"target": self._table.array[3].take(indices)}

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Rows:
        tokens = self._widened(indices, uses, 0, self._eos)
        # The source is the target moved one place right. It begins with the token
        # before the block, which at the start of a line is </s>.
        tokens.data[tokens.starts[self._table.array[2].take(indices) == 0]] = self._eos
        source, target = (
            Ragged(tokens.data, tokens.lengths - 1, tokens.starts + shift)
            for shift in (0, 1)
        )
        return Rows({"source": source, "target": target})


class FramedBlocks(_Blocks):
    """Blocks as ``source``, each after the token ``first``, and before any ``last``.

    Args:
        stated: The lengths by which the lines are divided. fairseq's denoising counts
            each line's ``</s>`` though it strips it, so they may exceed the true ones.
        spans: From :func:`block_spans`, for those lengths.
    """

    def __init__(
        self,
        lines: DatasetView,
        stated: np.ndarray,
        spans: np.ndarray,
        *,
        first: int,
        last: int | None = None,
    ) -> None:
        table = _table(stated, *spans[spans[:, 0] < spans[:, 1]].T)
        line, count, skipped, lengths = table
        offsets = offsets_of(line_lengths(lines))
        table[3] = np.minimum(lengths, offsets[line + count] - offsets[line] - skipped)
        super().__init__(lines, table)
        self._first, self._last = first, [] if last is None else [last]

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {"source": self._table.array[3].take(indices) + 1 + len(self._last)}

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Rows:
        greatest = max([self._first, *self._last])
        tokens = self._widened(indices, uses, len(self._last), greatest)
        tokens.data[tokens.starts] = self._first
        for token in self._last:
            tokens.data[tokens.starts + tokens.lengths - 1] = token
        return Rows({"source": tokens})
