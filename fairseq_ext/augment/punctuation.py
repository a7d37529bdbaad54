"""Text without punctuation, as speech recognition and chat give it."""

from __future__ import annotations

import regex

from fairseq_ext.augment import verbatim
from fairseq_ext.augment.change import Change, Columns, Draw
from fairseq_ext.core.languages import UNSPACED

_SPACED_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"
_HYPHENS = r"\-\u2010\u2011"
_KEPT = "|".join(
    [
        # 3.5, 10:30 and 1-2, also with Arabic's separators and at full width.
        r"(?<=\d)[.,:/\u00b7\u2013\u066b\u066c\uff0e\uff0f\uff1a](?=\d)",
        r"(?<=[\uff10-\uff19])\uff0c(?=[\uff10-\uff19])",
        rf"(?<!{_SPACED_LETTER})[\-\u2013\uff0d](?=\.?\d)",  # -5
        r"(?<![\w.])\.(?=\d)",  # .25
        rf"(?<=\w)['\u2019_{_HYPHENS}](?=\w)",  # don't, T-Shirt, COVID-19
        r"(?<=\p{Latin})\u00b7(?=\p{Latin})",  # Catalan's col·lecció
        r"(?<=\p{Lu}\p{Lu}):(?=\p{Ll})",  # Finnish's EU:n
        # Hebrew's marks for abbreviations, and its hyphen. Tibetan's dot in a word.
        r'(?<=\p{Hebrew})(?:[\u05f3\u05f4]|["\u05be](?=\p{Hebrew}))|\u0f0b',
        # Unicode counts these as punctuation, but they stand for words.
        r"[%&@#\u066a\u2030\uff03\uff05\uff06\uff20]",
    ]
)
_MARK = rf"(?:(?!{_KEPT})\p{{P}})"
#: Armenian writes its marks of a question or an exclamation within a word.
_ARMENIAN = r"[\u055a-\u055c\u055e\u055f]"
_REMOVED = "|".join(
    [
        # Marks that stand alone take a space with them. Other white space stays.
        rf"(?<=\S)\s++{_MARK}++(?!\S)",
        rf"(?<=^\s*)(?:{_MARK}++\s+)+",
        _ARMENIAN,
        # Marks between two words become a space, so that "yes/no" stays two words.
        rf"(?P<between>(?<={_SPACED_LETTER}{_ARMENIAN}?){_MARK}++"
        rf"(?=[{_HYPHENS}]?{_SPACED_LETTER}))",
        _MARK,
    ]
)
# Looking ahead spares most places in a line all of those tests.
_PUNCTUATION = regex.compile(rf"(?V1)(?=\p{{P}}|(?<=\S)\s+\p{{P}})(?:{_REMOVED})")


class StripPunctuation(Change):
    """Removes the punctuation of a share ``p`` of the rows; by default, the source's.

    Tags, addresses and placeholders stay, and so do the marks within a number or a
    word, and the signs ``% & @ #``. A line of nothing but punctuation is left alone.
    """

    name = "strip_punctuation"

    def rewrite(self, columns: Columns, draw: Draw) -> Columns:
        return {
            field: ["\n".join(map(_stripped, text.split("\n"))) for text in texts]
            for field, texts in columns.items()
        }


def _stripped(line: str) -> str:
    bare = verbatim.substituted(_PUNCTUATION, _replacement, line)
    return bare if bare.strip() else line


def _replacement(found: regex.Match[str]) -> str:
    return " " if found["between"] else ""
