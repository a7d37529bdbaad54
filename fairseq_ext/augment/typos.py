"""Typing mistakes, in any script."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import regex

from fairseq_ext.augment import verbatim
from fairseq_ext.augment.change import Change, Columns, Draw
from fairseq_ext.core.draws import threshold_of
from fairseq_ext.core.hashing import key_of, token_noise
from fairseq_ext.core.languages import UNSPACED
from fairseq_ext.core.ragged import offsets_of

# A letter takes its combining marks and joiners with it, as in Hindi and Persian.
_MARKS = r"\p{M}\u200c\u200d"
_LETTER = regex.compile(rf"\p{{L}}[{_MARKS}]*")
_LETTERS_ONLY = regex.compile(rf"\p{{L}}[\p{{L}}{_MARKS}]*")
# Where a script has no spaces, every two letters count as a word. Words with digits
# are matched too, so that no part of one is taken for a word.
_WORD = regex.compile(
    rf"(?V1)([[\p{{L}}\p{{N}}]--[{UNSPACED}]][[\p{{L}}\p{{N}}{_MARKS}]--[{UNSPACED}]]*"
    rf"|(?:[\p{{L}}&&[{UNSPACED}]][{_MARKS}]*){{1,2}})"
)
#: A replacement comes from within so many words: a row may be a whole document.
_NEAR_WORDS = 10


class Typos(Change):
    """Mistypes words in a share ``p`` of the rows; by default, only in the source.

    A mistyped word has two letters swapped, one dropped, doubled or replaced, or loses
    the space after it. A replacement is one of the row's own letters. Tags,
    addresses, placeholders and words that hold a digit are left alone.

    Args:
        words: In a chosen row, the chance that each word is mistyped.
    """

    name = "typos"

    def __init__(
        self, p: float, *, words: float = 0.1, field: str | Sequence[str] | None = None
    ) -> None:
        super().__init__(p, field=field)
        self._word_threshold = threshold_of(words, "the `words` of typos")

    @property
    def options(self) -> list[object]:
        return [self._word_threshold]

    def rewrite(self, columns: Columns, draw: Draw) -> Columns:
        return {
            field: self._mistyped(texts, draw.rows, key_of(draw.key, field))
            for field, texts in columns.items()
        }

    def _mistyped(self, texts: list[str], rows: np.ndarray, key: int) -> list[str]:
        parts = list(map(_divided, texts))
        counts = np.fromiter(map(len, parts), np.int64, len(parts)) // 2
        starts = offsets_of(counts)[:-1]

        def noise(purpose: str) -> np.ndarray:
            return token_noise(key_of(key, purpose), rows, starts, counts)

        chosen = np.flatnonzero(noise("words").astype(np.int64) < self._word_threshold)
        owners = np.arange(len(texts)).repeat(counts)[chosen]
        places = 2 * (chosen - starts[owners]) + 1
        draws = np.column_stack(
            [owners, places, *(noise(p)[chosen] for p in ("kind", "letter", "other"))]
        )
        for owner, place, *dice in draws.tolist():
            _mistype(parts[owner], place, *dice)
        return list(map("".join, parts))


def _divided(text: str) -> list[str]:
    """Return a list with the words, and whatever is verbatim, at the odd places."""
    first, *others = verbatim.split(text)
    parts = _WORD.split(first)
    for kept, between in zip(others[::2], others[1::2], strict=True):
        parts += kept, *_WORD.split(between)
    return parts


def _mistype(parts: list[str], place: int, kind: int, letter: int, other: int) -> None:
    """Make one typo in the word ``parts[place]``, in place.

    The other arguments are random integers. They choose the kind of typo among those
    that are possible, the letter that it hits, and a replacement.
    """
    if not _is_ordinary(parts[place]):
        return
    letters = _letters_of(parts[place])
    at = letter % len(letters)
    first = min(at, len(letters) - 2)  # Of the two letters that a swap exchanges.
    kinds = ["double", "replace"]
    if len(letters) > 1:
        kinds.append("drop")
        if letters[first] != letters[first + 1]:
            kinds.append("swap")
    if parts[place + 1] == " " and any(map(_is_ordinary, parts[place + 2 : place + 3])):
        kinds.append("lose the space")

    chosen = kinds[kind % len(kinds)]
    if chosen == "lose the space":
        parts[place + 1] = ""
    elif chosen == "swap":
        letters[first], letters[first + 1] = letters[first + 1], letters[first]
    elif chosen == "drop":
        del letters[at]
    elif chosen == "replace" and (others := _other_letters(parts, place, letters[at])):
        letters[at] = others[other % len(others)]
    else:
        letters.insert(at, letters[at])
    parts[place] = "".join(letters)


def _is_ordinary(word: str) -> bool:
    return word.isalpha() or _LETTERS_ONLY.fullmatch(word) is not None


def _letters_of(word: str) -> list[str]:
    return list(word) if word.isalpha() else _LETTER.findall(word)


def _other_letters(parts: list[str], place: int, letter: str) -> list[str]:
    """Return the letters, other than ``letter``, of the words near ``place``."""
    near = parts[max(1, place - 2 * _NEAR_WORDS) : place + 2 * _NEAR_WORDS + 1 : 2]
    words = "".join(filter(_is_ordinary, near))
    return [other for other in _letters_of(words) if other != letter]
