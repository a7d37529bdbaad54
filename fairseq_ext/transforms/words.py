"""Where words begin among subword tokens, and which tokens are not words."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.tokenizers import WORD_START

_BEGINS, _ENDS, _PROTECTED = 1, 2, 4
#: Matches a tag, such as ``<BT>``, ``__de__`` or ``[de_DE]``.
TAG = re.compile(r"<[^<>]+>|__\w[\w-]*__|\[[a-z]{2,3}_[A-Za-z]{2,4}\]")


class Words:
    """Tells the noise maps what a word is in a dictionary.

    It knows SentencePiece's ``▁`` and subword-nmt's ``@@``. Special symbols, ``tags``
    and symbols written like tags (``<BT>``, ``__de__``, ``[de_DE]``) are protected:
    noise leaves them alone.

    Args:
        sentencepiece: Whether the symbols are SentencePiece's. By default they are if
            over 2% begin with ``▁``.
        starts: For pieces of another kind, whether each symbol can begin a word.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        *,
        tags: Iterable[str] = (),
        sentencepiece: bool | None = None,
        starts: Sequence[bool] | None = None,
    ) -> None:
        symbols = dictionary.symbols
        begins = np.array([symbol.startswith(WORD_START) for symbol in symbols])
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
        flags = _BEGINS * begins + _ENDS * ~ends
        flags[protected] = _BEGINS | _ENDS | _PROTECTED
        self._flags = StoredArray(flags.astype(np.uint8))
        self._has_subwords = sentencepiece or bool(ends.any())
        padding = np.array([symbol.startswith("madeupword") for symbol in symbols])
        protected[dictionary.unk()] = True
        self._ordinary = StoredArray(np.flatnonzero(~protected & ~padding).astype("u4"))

    @property
    def ordinary(self) -> np.ndarray:
        """The ids that stand for text: no special symbol, tag or padding."""
        return self._ordinary.array

    def find(self, tokens: Ragged) -> tuple[np.ndarray, np.ndarray | None]:
        """For packed rows, mark the protected tokens and list where each word begins.

        The list is None if every token is a word.
        """
        flags = self._flags.array.take(tokens.data)
        protected = flags >= _PROTECTED
        if not self._has_subwords:
            return protected, None
        begins = (flags & _BEGINS).view(bool)
        begins[1:] &= (flags[:-1] & _ENDS) > 0
        begins |= protected
        begins[1:] |= protected[:-1]
        begins[tokens.starts[tokens.lengths > 0]] = True
        return protected, np.flatnonzero(begins)


def word_sizes(begins: np.ndarray, tokens: int) -> np.ndarray:
    """Return each word's number of tokens, given where the words begin."""
    sizes = np.empty_like(begins)
    np.subtract(begins[1:], begins[:-1], out=sizes[:-1])
    sizes[-1:] = tokens - begins[-1:]
    return sizes
