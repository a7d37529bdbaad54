"""Text without punctuation, as speech recognition and chat give it."""

from __future__ import annotations

import regex

from fairseq_ext.augment.change import TAG, UNSPACED, Change, Columns, Draw

_SPACED_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"
_KEPT = "|".join(
    [
        TAG,
        r"(?<=\d)[.,:/'-](?=\d)",  # 3.5, 10:30
        r"(?<!\S)-(?=\d)",  # -5
        r"(?<=[\p{L}\p{M}])['\u2019-](?=\p{L})",  # don't, T-Shirt
        r"[%&@#]",  # Unicode counts these as punctuation, but they stand for words.
    ]
)
_MARK = rf"(?:(?!{_KEPT})\p{{P}})"
# Marks between two words become a space, so that "yes/no" stays two words.
_PUNCTUATION = regex.compile(
    rf"(?V1)(?P<kept>{_KEPT})"
    rf"|(?P<between>(?<={_SPACED_LETTER}){_MARK}++(?={_SPACED_LETTER}))"
    r"|\p{P}"
)


class StripPunctuation(Change):
    """Removes the punctuation of a share ``p`` of the rows; by default, the source's.

    Tags stay, and so do the marks within a number, an apostrophe or a hyphen within a
    word, and the signs ``% & @ #``. A line of nothing but punctuation is left alone.
    """

    name = "strip_punctuation"

    def rewrite(self, columns: Columns, draw: Draw) -> Columns:
        return {
            field: ["\n".join(map(_stripped, text.split("\n"))) for text in texts]
            for field, texts in columns.items()
        }


def _stripped(line: str) -> str:
    bare = _PUNCTUATION.sub(_replacement, line)
    if bare == line or not bare.strip():
        return line
    return " ".join(bare.split())


def _replacement(found: regex.Match[str]) -> str:
    return " " if found["between"] else found["kept"] or ""
