"""The text that each symbol of a dictionary stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fairseq.data.encoders.gpt2_bpe_utils import bytes_to_unicode

from fairseq_ext.tokenizers import schemes
from fairseq_ext.tokenizers.base import WORD_START, Tokenizer

#: Matches a tag, such as ``<BT>``, ``__de__`` or ``[de_DE]``, but not a byte.
TAG = re.compile(r"<(?!0x..>)[^<>]+>|__\w[\w-]*__|\[[a-z]{2,3}_[A-Za-z]{2,4}\]")
#: SentencePiece spells a character that it lacks in such bytes.
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_LEVEL = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
BYTE_LEVEL_SPACE = "\u0120"
#: Pieces spell their spaces if over this share of them begin with one.
_LEAST_SPACED = 0.02


def spellings(
    symbols: Sequence[str], tokenizer: Tokenizer | None
) -> list[bytes] | None:
    """Return each symbol's text in UTF-8, with its spaces. It may be half a character.

    It is None for words and BPE pieces, whose spaces lie between the tokens.
    """
    pieces = tokenizer.pieces(symbols) if tokenizer else symbols
    least = _LEAST_SPACED * len(pieces)
    is_sentencepiece = tokenizer and tokenizer.scheme == schemes.SENTENCEPIECE
    if is_sentencepiece or sum(p.startswith(WORD_START) for p in pieces) > least:
        return list(map(_of_sentencepiece, pieces))
    has_every_byte = set(pieces).issuperset(map(chr, _BYTE_LEVEL))
    if has_every_byte or sum(p.startswith(BYTE_LEVEL_SPACE) for p in pieces) > least:
        return [p.translate(_BYTE_LEVEL).encode("latin-1", "replace") for p in pieces]
    return None


def _of_sentencepiece(piece: str) -> bytes:
    byte = _BYTE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(WORD_START, " ").encode()
