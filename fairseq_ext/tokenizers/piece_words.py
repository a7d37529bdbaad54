"""Tokenising words one by one with SentencePiece, where that gives a line's tokens.

It does if the model's normaliser turns a line into its words, each led by one ``▁``,
and no piece reaches from one word into the next. The library shows few of a model's
settings unless protobuf is installed, so they are read here from the model's bytes;
the field numbers are those of ``sentencepiece_model.proto``.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.ragged import Ragged
from fairseq_ext.core.splicing import spliced
from fairseq_ext.tokenizers.base import UNKNOWN, WORD_START, WordTokens
from fairseq_ext.tokenizers.unigram_margins import UnigramMargins

_TRAINER, _NORMALIZER = 2, 3
_MODEL_TYPE, _WHITESPACE_AS_SUFFIX = 3, 24
_RULES, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2
_PIECE_TAG = 10
# The library returns a list for each word. 700 new lists start Python's garbage
# collector, whose full passes visit every object that torch has made.
_WORDS_AT_ONCE = 600


class PieceWords:
    """Tokenises words with a model that ``word_tokenizer`` has approved."""

    def __init__(
        self,
        processor: Any,
        pieces: pa.Array,
        keep_unk: bool,
        margins: UnigramMargins | None,
    ) -> None:
        # A BPE model needs no margins: it ranks merges, and sums no scores.
        self._processor, self._keep_unk, self._margins = processor, keep_unk, margins
        # An id is ambiguous if it is the unknown one, which stands for any text, or if
        # its piece holds white space, and so becomes several tokens.
        tokens = pc.utf8_split_whitespace(pieces)
        self._is_ambiguous = pc.list_value_length(tokens).to_numpy() != 1
        self._is_ambiguous[processor.unk_id()] = True

    def __call__(self, words: list[str]) -> WordTokens:
        pieces = self._encoded(words)
        places = np.flatnonzero(self._is_ambiguous.take(pieces.data))
        is_ambiguous = np.zeros(len(words), bool)
        is_ambiguous[pieces.starts.searchsorted(places, "right") - 1] = True
        # A typed "▁" is dropped at the end of the input, and kept before a space.
        pattern = f"{WORD_START}|{UNKNOWN}" if self._keep_unk else WORD_START
        odd = pc.match_substring_regex(pa.array(words, pa.large_string()), pattern)
        is_unsure = odd.to_numpy(zero_copy_only=False)

        # Such words are tokenised again, into strings in place of ids.
        again, whole = (
            np.flatnonzero(is_ambiguous | is_unsure),
            np.zeros(len(words), bool),
        )
        others: list[str] = []
        lengths = np.zeros(len(again), np.int64)
        for number, at in enumerate(again.tolist()):
            tokens = self._processor.encode(words[at], out_type=str)
            is_unsure[at] |= " ".join(tokens).split() != tokens
            if self._keep_unk and words[at] == UNKNOWN:
                tokens, whole[at] = [UNKNOWN], True
            others += tokens
            lengths[number] = len(tokens)
        spelt = Ragged(len(self._is_ambiguous) + np.arange(len(others)), lengths)
        pieces = spliced(pieces, again, spelt).packed()

        cost, slack = np.zeros(len(words)), np.full(len(words), np.inf)
        if self._margins:
            cost, slack = self._margins.measure(pieces, others)
        slack[is_unsure] = 0
        cost[whole], slack[whole] = 0, np.inf
        return WordTokens(pieces, cost, slack, others)

    def _encoded(self, words: list[str]) -> Ragged:
        ids: list[int] = []
        lengths: list[int] = []
        for start in range(0, len(words), _WORDS_AT_ONCE):
            part = words[start : start + _WORDS_AT_ONCE]
            rows = self._processor.encode(part, num_threads=1)
            ids += itertools.chain.from_iterable(rows)
            lengths += map(len, rows)
            rows.clear()
        return Ragged(np.array(ids, np.int32), np.array(lengths, np.int64))


def word_tokenizer(
    processor: Any, pieces: Sequence[str], keep_unk: bool
) -> PieceWords | None:
    """Return a tokenizer of single words, or None if the model needs whole lines."""
    model = _fields(_after_pieces(processor.serialized_model_proto()))
    array = pa.array(pieces, pa.large_string())
    trainer, normalizer = (_fields(model.get(n, b"")) for n in (_TRAINER, _NORMALIZER))
    kind, ids = trainer.get(_MODEL_TYPE, _UNIGRAM), list(range(len(pieces)))
    switches = _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES, _ESCAPE_SPACES
    if (
        kind not in (_UNIGRAM, _BPE)
        or trainer.get(_WHITESPACE_AS_SUFFIX)
        or not all(normalizer.get(switch, True) for switch in switches)
        or _rules_touch_spaces(normalizer.get(_RULES, b""))
        # User-defined symbols are among the pieces.
        or pc.any(pc.match_substring_regex(array, f"(?s) |.{WORD_START}")).as_py()
        # Adjacent unknown characters become one piece, so an unknown "▁" would
        # join two words.
        or WORD_START not in pieces
        # How BPE takes an unused piece apart depends on the rest of the line.
        or any(processor.is_unused(ids))
    ):
        return None
    margins = None
    if kind == _UNIGRAM:
        margins = UnigramMargins(pieces, processor.get_score(ids))
    return PieceWords(processor, array, keep_unk, margins)


def _rules_touch_spaces(rules: bytes) -> bool:
    """Say whether a normalisation rule matches a space, or writes two or a ``▁``.

    The rules are stored as a length, a Darts-clone trie of their inputs, and then
    their outputs.
    """
    if not rules:
        return False
    size = int.from_bytes(rules[:4], "little")
    units = np.frombuffer(rules, "<u4", size // 4, 4).astype(np.int64)
    offsets = (units >> 10) << ((units & 512) >> 6)
    nodes = np.flatnonzero((units < 1 << 31) & (offsets > 0))
    children = units.take(nodes ^ offsets[nodes] ^ ord(" "), mode="clip")
    reads_space = ((children & (1 << 31 | 255)) == ord(" ")).any()
    written = rules[4 + size :]
    return bool(reads_space) or b"  " in written or WORD_START.encode() in written


def _after_pieces(model: bytes) -> bytes:
    """Skip the pieces, which come first and are nearly all of a model's bytes."""
    at = 0
    while at < len(model) and model[at] == _PIECE_TAG and model[at + 1] < 128:
        at += 2 + model[at + 1]
    return model[at:]


def _fields(message: bytes) -> dict[int, Any]:
    """Return the last value of each field of a protocol buffer: a number or bytes."""
    fields: dict[int, Any] = {}
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire = divmod(tag, 8)
        if wire == 0:
            fields[number], at = _varint(message, at)
        else:
            size, at = (
                _varint(message, at) if wire == 2 else (4 if wire == 5 else 8, at)
            )
            fields[number], at = message[at : at + size], at + size
    return fields


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while message[at] > 127:
        value, shift, at = value | (message[at] & 127) << shift, shift + 7, at + 1
    return value | message[at] << shift, at + 1
