"""Whether a SentencePiece model cuts a word alone as it does within a line.

It does if its normaliser turns a line into its words, each led by one ``▁``, and no
piece reaches from one word into the next. The library shows few of a model's settings
unless protobuf is installed, so they are read here from the model's bytes; the field
numbers are those of ``sentencepiece_model.proto``.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.readers.tokenizers.base import (
    UNKNOWN,
    WORD_START,
    CutWords,
    split_spaced,
)
from fairseq_ext.readers.tokenizers.ties import Ties

_TRAINER, _NORMALIZER = 2, 3
_MODEL_TYPE, _WHITESPACE_AS_SUFFIX = 3, 24
_RULES, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2


@dataclass(frozen=True)
class PieceWords:
    """Cuts words with a model that ``word_cutter`` has passed."""

    processor: Any
    keep_unk: bool
    #: None for BPE, whose merges are ranked and not summed.
    ties: Ties | None

    def __call__(self, words: list[str]) -> CutWords:
        pieces = self.processor.encode(words, out_type=str, num_threads=1)
        rows = list(map(" ".join, pieces))
        cost, slack = np.zeros(len(words)), np.full(len(words), np.inf)
        if self.ties:
            cost, slack = self.ties.measure(rows)
        # A typed "▁" is dropped at the end of the input, and kept before a space.
        pattern = f"{WORD_START}|{UNKNOWN}" if self.keep_unk else WORD_START
        odd = pc.match_substring_regex(pa.array(words, pa.large_string()), pattern)
        for at in np.flatnonzero(odd):
            rows[at], cost[at] = UNKNOWN, 0
            slack[at] = np.inf if words[at] == UNKNOWN else 0
        return CutWords(split_spaced(rows), cost, slack)


def word_cutter(
    processor: Any, pieces: Sequence[str], keep_unk: bool
) -> PieceWords | None:
    """Return a way to cut words one by one, or None if the model allows none."""
    model = _fields(processor.serialized_model_proto())
    trainer, normalizer = (_fields(model.get(n, b"")) for n in (_TRAINER, _NORMALIZER))
    kind, ids = trainer.get(_MODEL_TYPE, _UNIGRAM), list(range(len(pieces)))
    switches = _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES, _ESCAPE_SPACES
    if (
        kind not in (_UNIGRAM, _BPE)
        or trainer.get(_WHITESPACE_AS_SUFFIX)
        or not all(normalizer.get(switch, True) for switch in switches)
        or _rules_touch_spaces(normalizer.get(_RULES, b""))
        # User-defined symbols are among the pieces.
        or any(" " in piece or WORD_START in piece[1:] for piece in pieces)
        # Unknown characters are run together, and so would be an unknown "▁".
        or WORD_START not in pieces
        # How BPE takes an unused piece apart depends on the rest of the line.
        or any(processor.is_unused(ids))
    ):
        return None
    ties = Ties(pieces, processor.get_score(ids)) if kind == _UNIGRAM else None
    return PieceWords(processor, keep_unk, ties)


def _rules_touch_spaces(rules: bytes) -> bool:
    """Say whether a rule reads a space, or writes two of them or a ``▁``.

    The rules are a length, a Darts-clone trie of what they read, and what they write.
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
