"""Capitals, title case and lower case, by each language's own rules.

Python's ``str.upper`` and ``str.lower`` know ß and Greek's final sigma, which Arrow's
functions do not. What depends on the language is added here.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import regex

from fairseq_ext.augment import verbatim
from fairseq_ext.augment.change import Change, Columns, Draw
from fairseq_ext.augment.verbatim import ENTITY, TAG, WORD
from fairseq_ext.core.languages import Language, language_of

_DOTLESS_I, _DOTTED_CAPITAL_I = "\u0131", "\u0130"

_GEORGIAN = "\u10a0-\u10ff\u1c90-\u1cbf"
#: Letters whose other case is of no use: Georgian's, and the signs for micro and ohm.
_FIXED = f"{_GEORGIAN}\u00b5\u2126"
#: Greek's mu is the micro sign too, before a Latin letter.
_MU, _GREEK_MU = "\u03bc", "\u03bc(?![a-zA-Z])"
_CHANGEABLE = regex.compile(f"(?:[^{_FIXED}{_MU}{TAG}{ENTITY}{WORD}]+|{_GREEK_MU})+")
#: A word's first letter, which may follow a quote or a bracket.
_FIRST_LETTER = regex.compile(
    rf"(?<![^ \n{TAG}])[^\w \n{TAG}]*\K(?:[^\P{{Ll}}{_FIXED}{_MU}]|{_GREEK_MU})"
)
_CASED = regex.compile(rf"(?![{_GEORGIAN}])[\p{{Ll}}\p{{Lu}}]")
_CASELESS = regex.compile(rf"[\p{{Lo}}{_GEORGIAN}]")
_GREEK_WORD = regex.compile(r"[\p{Greek}][\p{Greek}\p{M}]+")
_ACCENT, _DIAERESIS = "\u0301", "\u0308"
# An accent on the first of two vowels shows that they are spoken apart. In capitals, a
# diaeresis on the second shows that instead. These are alpha, epsilon, omicron and
# upsilon, and then iota and upsilon.
_SPOKEN_APART = re.compile(
    f"([\u0391\u0395\u039f\u03a5]){_ACCENT}([\u0399\u03a5])(?!{_DIAERESIS})"
)


class _CaseChange(Change):
    """Changes the case of all text that is not verbatim.

    Args:
        language: Whose rules apply. By default, each field's own language.
    """

    needs_cased_source = True
    #: Matches each stretch of text that ``convert`` is given.
    stretches = _CHANGEABLE

    def __init__(
        self,
        p: float,
        *,
        field: str | Sequence[str] | None = None,
        language: str | None = None,
    ) -> None:
        super().__init__(p, field=field)
        self._language = language

    @property
    def options(self) -> list[object]:
        return [self._language]

    def convert(self, rules: str, text: str) -> str:
        """Return the new text. ``rules`` is the language's ``case``."""
        raise NotImplementedError

    def _converted(self, language: Language | None, text: str) -> str:
        # Turkish has the Latin script, so only Greek can be told by its letters.
        rules = language.case if language else "greek"
        return verbatim.substituted(
            self.stretches, lambda found: self.convert(rules, found[0]), text
        )

    def rewrite(self, columns: Columns, draw: Draw) -> Columns:
        # A target in capitals for a source that cannot show them would be pure noise.
        source = next(iter(columns.values()))
        are_changed = [not self.needs_cased_source or _has_case(s) for s in source]
        changed = {}
        for field, texts in columns.items():
            language = language_of(self._language or draw.languages.get(field))
            changed[field] = [
                self._converted(language, text) if is_changed else text
                for text, is_changed in zip(texts, are_changed, strict=True)
            ]
        return changed


class UpperCase(_CaseChange):
    """Writes a share ``p`` of the rows in capitals; by default, in every field."""

    name = "upper_case"
    changes_all_fields = True

    def convert(self, rules: str, text: str) -> str:
        if rules == "turkic":
            text = text.replace("i", _DOTTED_CAPITAL_I)
        if rules == "greek":
            return _GREEK_WORD.sub(_without_accents, text.upper())
        return text.upper()


class TitleCase(_CaseChange):
    """Capitalises each word of a share ``p`` of the rows; by default, in every field.

    The other letters stay as they are: "don't" becomes "Don't", and "NATO" is kept.
    """

    name = "title_case"
    changes_all_fields = True
    stretches = _FIRST_LETTER

    def convert(self, rules: str, text: str) -> str:
        return _DOTTED_CAPITAL_I if rules == "turkic" and text == "i" else text.title()


class LowerCase(_CaseChange):
    """Writes a share ``p`` of the rows in lower case; by default, only the source."""

    name = "lower_case"
    needs_cased_source = False

    def convert(self, rules: str, text: str) -> str:
        # `lower` would write the dot of İ as a combining mark, over the i's own dot.
        text = text.replace(_DOTTED_CAPITAL_I, "i").replace("I\u0307", "i")
        if rules == "turkic":
            text = text.replace("I", _DOTLESS_I)
        return text.lower()


def _has_case(text: str) -> bool:
    """Say whether most of a text's letters have case. A brand name is not enough."""
    text = "".join(verbatim.split(text)[::2])
    if text.isascii() or not _CASELESS.search(text):
        return _CASED.search(text) is not None
    return len(_CASED.findall(text)) > len(_CASELESS.findall(text))


def _without_accents(word: regex.Match[str]) -> str:
    """Spell a Greek word of several capitals as it is printed."""
    letters = unicodedata.normalize("NFD", word[0])
    letters = _SPOKEN_APART.sub(rf"\1\2{_DIAERESIS}", letters)
    return unicodedata.normalize("NFC", letters.replace(_ACCENT, ""))
