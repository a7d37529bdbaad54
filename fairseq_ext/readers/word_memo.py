"""Cutting each distinct word once, for tokenizers that allow it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.ragged import Ragged
from fairseq_ext.readers.tokenizers.base import CutWords

#: Then all are forgotten; the frequent ones are back within a block.
MAX_WORDS = 1 << 19
# Longer ones, as in scripts that have no spaces, do not come again.
_MAX_WORD_BYTES = 96


class _Known(NamedTuple):
    """Words' ids, with ``cost`` and ``slack`` as in ``CutWords``."""

    ids: Ragged
    cost: np.ndarray
    slack: np.ndarray

    def take(self, words: np.ndarray) -> _Known:
        return _Known(self.ids.take(words), self.cost[words], self.slack[words])

    def followed_by(self, other: _Known) -> _Known:
        return _Known(
            Ragged.concatenate([self.ids, other.ids]),
            np.concatenate([self.cost, other.cost]),
            np.concatenate([self.slack, other.slack]),
        )


# Slot 0 stands for any word that is too long. Having no slack, it is never used.
_START = _Known(Ragged(np.zeros(0, np.int32), np.zeros(1, np.int64)), *np.zeros((2, 1)))


class WordMemo:
    """Turns lines into ids by their words. Threads may share it.

    Args:
        cut_words: A tokenizer's ``word_cutter``.
        cut_lines: Its ``split_array``, for the lines that must be cut whole.
        look_up: From rows of tokens to rows of ids.
    """

    def __init__(
        self,
        cut_words: Callable[[list[str]], CutWords],
        cut_lines: Callable[[pa.Array], pa.Array],
        look_up: Callable[[pa.Array], Ragged],
    ) -> None:
        self._cut_words, self._cut_lines, self._look_up = cut_words, cut_lines, look_up
        self._lock = threading.Lock()
        self._slots: dict[str, int] = {}
        self._known = _START

    def ids(self, lines: pa.Array) -> Ragged:
        # Every line gives at least one word, if only an empty one.
        rows = pc.split_pattern(pc.utf8_trim_whitespace(lines), " ")
        words = rows.values.dictionary_encode()
        uses, bounds = (
            words.indices.to_numpy().astype(np.intp),
            np.asarray(rows.offsets),
        )
        known = self._recall(words.dictionary)
        tokens = known.ids.packed().take(uses)
        ids = Ragged(tokens.flat(), np.add.reduceat(tokens.lengths, bounds[:-1]))
        cost = np.add.reduceat(known.cost.take(uses), bounds[:-1])
        slack = np.minimum.reduceat(known.slack.take(uses), bounds[:-1])
        unsure = np.flatnonzero(slack <= cost)
        if not len(unsure):
            return ids
        whole = self._look_up(self._cut_lines(lines.take(unsure)))
        order = np.arange(len(ids))
        order[unsure] = len(ids) + np.arange(len(unsure))
        return Ragged.concatenate([ids, whole]).take(order).packed()

    def _recall(self, distinct: pa.Array) -> _Known:
        """Return what is known of each word, having cut the new ones."""
        words = distinct.to_numpy(zero_copy_only=False)
        with self._lock:
            if len(self._slots) > MAX_WORDS:
                self._slots, self._known = {}, _START
            found = map(self._slots.get, words.tolist(), itertools.repeat(0))
            slots, known = np.fromiter(found, np.intp, len(words)), self._known
        is_short = pc.binary_length(distinct).to_numpy() <= _MAX_WORD_BYTES
        is_new = (slots == 0) & is_short
        if not is_new.any():
            return known.take(slots)
        new = words[is_new].tolist()
        tokens, cost, slack = self._cut_words(new)
        fresh = _Known(self._look_up(tokens), cost, slack)
        with self._lock:
            self._slots.update(zip(new, itertools.count(len(self._known.ids))))
            self._known = self._known.followed_by(fresh)
        # Another thread may have emptied the memo, so this goes by what was seen.
        order = np.arange(len(words))
        order[is_new] = len(words) + np.arange(len(new))
        return known.take(slots).followed_by(fresh).take(order)
