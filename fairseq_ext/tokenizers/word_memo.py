"""Tokenising each distinct word once, for tokenizers that allow it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.ragged import Ragged
from fairseq_ext.core.splicing import spliced
from fairseq_ext.tokenizers.base import WordTokens
from fairseq_ext.tokenizers.word_table import CHUNK, WordTable

#: A memo that reaches this size is emptied. The frequent words return within a block.
MAX_CHUNKS = 1 << 20
# Longer words, as in scripts without spaces, hardly repeat and are not remembered.
_MAX_WORD_BYTES = 96


class _KnownWords:
    """The ids, ``cost`` and ``slack`` of each word, by its number in ``table``."""

    def __init__(self, room: int) -> None:
        self.table = WordTable(room)
        self.cost, self.slack = np.zeros((2, room), np.float32)
        #: Done once every word in the table has been filled in.
        self.filled: Future[None] | None = None
        self._starts, self._lengths = np.zeros((2, room), np.int64)
        self._ids, self._used = np.zeros(0, np.int32), 0

    def fill(self, rows: np.ndarray, words: WordTokens) -> None:
        """Store new words. One thread at a time may write, while others read."""
        ids = words.pieces.packed()
        start, self._used = self._used, self._used + len(ids.data)
        if self._used > len(self._ids):
            self._ids = np.pad(self._ids, (0, self._used))
        self._ids[start : self._used] = ids.data
        self._starts[rows], self._lengths[rows] = start + ids.starts, ids.lengths
        self.cost[rows], self.slack[rows] = words.cost, words.slack

    def ids(self, rows: np.ndarray) -> Ragged:
        return Ragged(self._ids, self._lengths.take(rows), self._starts.take(rows))


class WordMemo:
    """Turns lines into ids by looking up their words. Threads may share it.

    Args:
        tokenize_words: Turns new words into ids.
        tokenize_lines: The same for the lines that must be tokenised whole.
    """

    def __init__(
        self,
        tokenize_words: Callable[[list[str]], WordTokens],
        tokenize_lines: Callable[[pa.Array], Ragged],
    ) -> None:
        self._tokenize_words, self._tokenize_lines = tokenize_words, tokenize_lines
        self._lock = threading.Lock()
        self._known = _KnownWords(1)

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
        tokens = known.ids(uses)
        ids = Ragged(tokens.flat(), np.add.reduceat(tokens.lengths, firsts))
        slack = known.slack.take(uses)
        slack[long] = 0
        cost = np.add.reduceat(known.cost.take(uses), firsts)
        unsure = np.flatnonzero(np.minimum.reduceat(slack, firsts) <= cost)
        if not len(unsure):
            return ids
        return spliced(ids, unsure, self._tokenize_lines(lines.take(unsure))).packed()

    def _recall(
        self, text: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, _KnownWords]:
        """Tokenise the new words. Return each word's number, and the memo it is in."""
        most = int(((sizes + (CHUNK - 1)) // CHUNK).sum())
        with self._lock:
            if self._known.table.size + most > self._known.table.room:
                self._known = _KnownWords(max(MAX_CHUNKS, most + 1))
            known, first = self._known, self._known.table.size
            uses = known.table.numbers(text, starts, sizes).astype(np.intp)
            count, before = known.table.size - first, known.filled
            after = known.filled = Future()
        try:
            # Find one occurrence of each new number. A chunk in mid-word has none.
            examples, new = np.full(count, -1), np.flatnonzero(uses >= first)
            examples[uses[new] - first] = new
            rows = np.flatnonzero(examples >= 0)
            words = Ragged(text, sizes, starts).take(examples[rows]).flat()
            fresh = self._tokenize_words(words.tobytes().decode().split(" ")[:-1])
            if before:
                before.result()  # An earlier block's new words may be in this one too.
            known.fill(first + rows, fresh)
        except BaseException as error:
            with self._lock:
                self._known = _KnownWords(1)
            after.set_exception(error)
            raise
        after.set_result(None)
        return uses, known


def _spaced(lines: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of the stripped lines, a space after each, and their starts."""
    ends = (pa.scalar(end, lines.type) for end in ("", " "))
    spaced = pc.binary_join_element_wise(pc.utf8_trim_whitespace(lines), *ends)
    _, offsets, data = spaced.cast(pa.large_string()).buffers()
    bounds = np.frombuffer(offsets, np.int64, len(lines) + 1)
    return np.pad(np.frombuffer(data, np.uint8, bounds[-1]), (0, CHUNK)), bounds[:-1]
