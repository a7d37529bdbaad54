"""Cutting each distinct word once, for tokenizers that allow it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.ragged import Ragged
from fairseq_ext.readers.tokenizers.base import CutWords
from fairseq_ext.readers.word_table import CHUNK, WordTable

#: Then all words are forgotten; the frequent ones are back within a block.
MAX_CHUNKS = 1 << 20
# Longer ones, as in scripts that have no spaces, do not come again.
_MAX_WORD_BYTES = 96


class WordMemo:
    """Turns lines into ids by their words. Threads may share it.

    Args:
        cut_words: Cuts words into ids.
        cut_lines: The same for the lines that must be cut whole.
    """

    def __init__(
        self,
        cut_words: Callable[[list[str]], CutWords],
        cut_lines: Callable[[pa.Array], Ragged],
    ) -> None:
        self._cut_words, self._cut_lines = cut_words, cut_lines
        self._lock = threading.Lock()
        self._forget(1)

    def _forget(self, room: int) -> None:
        self._table = WordTable(room)
        #: A row for each of the table's numbers, once their words have been cut.
        self._known: Future[CutWords] = Future()
        nothing = Ragged(np.zeros(0, np.int32), np.zeros(1, np.int64))
        self._known.set_result(CutWords(nothing, *np.zeros((2, 1), np.float32)))

    def ids(self, lines: pa.Array) -> Ragged:
        text, line_starts = _spaced(lines)
        ends = np.flatnonzero(text == ord(" ")) + 1
        sizes = np.diff(ends, prepend=0)
        starts = ends - sizes
        # Every line has at least one word, if only an empty one.
        firsts = starts.searchsorted(line_starts)
        long = np.flatnonzero(sizes > _MAX_WORD_BYTES)
        starts[long], sizes[long] = ends[long] - 1, 1
        uses, known = self._recall(text, starts, sizes)
        tokens = known.pieces.take(uses)
        ids = Ragged(tokens.flat(), np.add.reduceat(tokens.lengths, firsts))
        slack = known.slack.take(uses)
        slack[long] = 0
        cost = np.add.reduceat(known.cost.take(uses), firsts)
        unsure = np.flatnonzero(np.minimum.reduceat(slack, firsts) <= cost)
        if not len(unsure):
            return ids
        order = np.arange(len(ids))
        order[unsure] = len(ids) + np.arange(len(unsure))
        whole = self._cut_lines(lines.take(unsure))
        return Ragged.concatenate([ids, whole]).take(order).packed()

    def _recall(
        self, text: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, CutWords]:
        """Return each word's row in what is known, having cut the new ones."""
        most = len(starts) + int(sizes.sum()) // CHUNK
        with self._lock:
            if self._table.size + most > self._table.room:
                self._forget(max(MAX_CHUNKS, most + 1))
            first = self._table.size
            uses = self._table.numbers(text, starts, sizes).astype(np.intp)
            count, before = self._table.size - first, self._known
            after = self._known = Future()
        try:
            # One use of each new number; none, for a chunk that ends no word.
            examples, new = np.full(count, -1), np.flatnonzero(uses >= first)
            examples[uses[new] - first] = new
            is_word = examples >= 0
            words = Ragged(text, sizes, starts).take(examples[is_word]).flat()
            fresh = self._cut_words(words.tobytes().decode().split(" ")[:-1])
            # An earlier block's new words may be in this one: wait for them.
            after.set_result(_extended(before.result(), fresh, is_word))
        except BaseException as error:
            after.set_exception(error)
            with self._lock:
                self._forget(1)
            raise
        return uses, after.result()


def _spaced(lines: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of the stripped lines, a space after each, and their starts."""
    ends = (pa.scalar(end, lines.type) for end in ("", " "))
    spaced = pc.binary_join_element_wise(pc.utf8_trim_whitespace(lines), *ends)
    _, offsets, data = spaced.cast(pa.large_string()).buffers()
    bounds = np.frombuffer(offsets, np.int64, len(lines) + 1)
    return np.pad(np.frombuffer(data, np.uint8, bounds[-1]), (0, CHUNK)), bounds[:-1]


def _extended(known: CutWords, fresh: CutWords, is_word: np.ndarray) -> CutWords:
    """Return ``known`` with a row for each mark, which is empty where that is false."""

    def column(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        values = np.pad(old, (0, len(is_word)))
        values[len(old) :][is_word] = new
        return values

    data = np.concatenate([known.pieces.data, fresh.pieces.flat()])
    return CutWords(
        Ragged(data, column(known.pieces.lengths, fresh.pieces.lengths)),
        column(known.cost, fresh.cost),
        column(known.slack, fresh.slack),
    )
