"""Where words begin among subword tokens, and which tokens are not words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import regex
from fairseq.data import Dictionary

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.languages import CJK, UNSPACED
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.tokenizers import WORD_START, Tokenizer
from fairseq_ext.tokenizers.spelling import TAG, spellings

# A word begins at a token with one of the first flags, if the token before it has the
# matching one of the second. The first pair is the tokenizer's own rule. By the other
# two, a word begins before and after a piece in a script without spaces.
_BEGINS, _BEGINS_UNSPACED, _STANDS_ALONE = 1, 2, 4
_ENDS, _IS_NO_SPACE, _ENDS_UNSPACED = 8, 16, 32
_PAIRS, _PROTECTED = 3, 64
#: The letters and punctuation of such scripts. Digits and their point stay together.
_UNSPACED = regex.compile(
    rf"[[[{UNSPACED}]--\p{{N}}][[{CJK}]&&\p{{P}}--\uff0e]]", regex.VERSION1
)
#: A combining mark, or the rest of a character that an earlier piece began.
_DEPENDENT = regex.compile(r"[\p{M}\udc80-\udcbf]")


class Words:
    """Tells the noise maps what a word is in a dictionary.

    It knows SentencePiece's ``▁`` and subword-nmt's ``@@``. Special symbols, ``tags``
    and symbols written like tags (``<BT>``, ``__de__``, ``[de_DE]``) are protected:
    noise leaves them alone. In a script without spaces, each piece is a word.

    Args:
        sentencepiece: Whether the symbols are SentencePiece's. By default they are if
            over 2% begin with ``▁``.
        starts: For pieces of another kind, whether each symbol can begin a word.
        tokenizer: What made the tokens, if it is known. It then gives ``starts``.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        *,
        tags: Iterable[str] = (),
        sentencepiece: bool | None = None,
        starts: Sequence[bool] | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        symbols = dictionary.symbols
        begins = np.array([symbol.startswith(WORD_START) for symbol in symbols])
        if tokenizer and starts is None:
            starts = tokenizer.word_starts(symbols)
        if starts is not None:
            begins, sentencepiece = np.array(starts, bool), not all(starts)
        elif sentencepiece is None:
            sentencepiece = bool(begins.mean() > 0.02)
        begins |= not sentencepiece
        ends = np.array([symbol.endswith("@@") for symbol in symbols])
        protected = np.array([bool(TAG.fullmatch(symbol)) for symbol in symbols])
        protected[: dictionary.nspecial] = True
        protected[[dictionary.index(tag) for tag in tags]] = True
        protected[dictionary.unk()] = False
        texts = spellings(symbols, tokenizer) or [
            symbol.removeprefix("##").removesuffix("@@").encode() for symbol in symbols
        ]
        flags = _BEGINS * begins + _ENDS * ~ends + list(map(_script_flags, texts))
        flags[protected] = _BEGINS | _ENDS | _PROTECTED
        self._flags = StoredArray(flags.astype(np.uint8))
        self._has_subwords = sentencepiece or bool(ends.any())
        padding = np.array([s.startswith(("madeupword", "<0x")) for s in symbols])
        protected[dictionary.unk()] = True
        self._ordinary = StoredArray(np.flatnonzero(~protected & ~padding).astype("u4"))

    @property
    def ordinary(self) -> np.ndarray:
        """The ids that stand for text: no special symbol, tag, byte or padding."""
        return self._ordinary.array

    def has_unspaced(self, tokens: Ragged) -> bool:
        """Say whether any token is in a script without spaces."""
        return bool((self._flags.array.take(tokens.flat()) & _ENDS_UNSPACED).any())

    def find(self, tokens: Ragged) -> tuple[np.ndarray, np.ndarray | None]:
        """For packed rows, mark the protected tokens and list where each word begins.

        The list is None if every token is a word.
        """
        flags = self._flags.array.take(tokens.data)
        protected = flags >= _PROTECTED
        if not self._has_subwords:
            return protected, None
        begins = protected.copy()
        begins[1:] |= (flags[1:] & (flags[:-1] >> _PAIRS) & (_ENDS - 1)) > 0
        begins[1:] |= protected[:-1]
        begins[tokens.starts[tokens.lengths > 0]] = True
        return protected, np.flatnonzero(begins)


def _script_flags(text: bytes) -> int:
    """Return the flags that a piece has by its first and last characters."""
    if text.isascii():
        return _STANDS_ALONE | (_IS_NO_SPACE if text != b" " else 0)
    # A piece may end within a character. Any ending shows that character's script.
    first = (text + b"\x81" * 3).decode(errors="surrogateescape")[0]
    last = text.decode(errors="surrogateescape")[-1]
    flags = _IS_NO_SPACE | (_ENDS_UNSPACED if _UNSPACED.match(last) else 0)
    if not _DEPENDENT.match(first):
        flags |= _STANDS_ALONE | (_BEGINS_UNSPACED if _UNSPACED.match(first) else 0)
    return flags


def word_sizes(begins: np.ndarray, tokens: int) -> np.ndarray:
    """Return each word's number of tokens, given where the words begin."""
    sizes = np.empty_like(begins)
    np.subtract(begins[1:], begins[:-1], out=sizes[:-1])
    sizes[-1:] = tokens - begins[-1:]
    return sizes


def word_edges(tokens: Ragged, words: Words | None) -> tuple[np.ndarray, np.ndarray]:
    """For packed rows, return where each word begins, and each row's first word.

    Both arrays end with one more value, which closes the last word or row. Without
    ``words``, every token is a word.
    """
    begins = words.find(tokens)[1] if words else None
    offsets = offsets_of(tokens.lengths)
    if begins is None:
        return np.arange(offsets[-1] + 1), offsets
    return np.append(begins, offsets[-1]), begins.searchsorted(offsets)
