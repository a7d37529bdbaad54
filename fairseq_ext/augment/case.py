"""Capitals, title case and lower case, by each language's own rules.

Python's ``str.upper`` and ``str.lower`` know ß and Greek's final sigma, which Arrow's
functions do not. What depends on the language is added here.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Sequence

import regex

from fairseq_ext.augment.change import Change, Columns, Draw, outside_tags

#: The languages in which the capital of i is İ, and the small letter of I has no dot.
_TURKIC = frozenset({"tr", "tur", "az", "aze", "azj", "crh"})
_GREEK = frozenset({"el", "ell", "gre"})
_DOTLESS_I, _DOTTED_CAPITAL_I = "\u0131", "\u0130"

_CASED, _CASELESS = regex.compile(r"[\p{Ll}\p{Lu}]"), regex.compile(r"\p{Lo}")
_GREEK_WORD = regex.compile(r"[\p{Greek}][\p{Greek}\p{M}]+")
_ACCENT, _DIAERESIS = "\u0301", "\u0308"
# An accent on the first of two vowels shows that they are spoken apart. In capitals, a
# diaeresis on the second shows that instead. These are alpha, epsilon, omicron and
# upsilon, and then iota and upsilon.
_SPOKEN_APART = re.compile(
    f"([\u0391\u0395\u039f\u03a5]){_ACCENT}([\u0399\u03a5])(?!{_DIAERESIS})"
)
_FIRST_LETTER = re.compile(r"\W*?[^\W\d_]")


class _CaseChange(Change):
    """Changes the case of all text but tags.

    Args:
        language: Whose rules apply. By default, each field's own language.
    """

    #: Whether a row is left alone if its source is in a script that has no case.
    needs_cased_source = True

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

    def convert(self, language: str, text: str) -> str:
        raise NotImplementedError

    def rewrite(self, columns: Columns, draw: Draw) -> Columns:
        # A target in capitals for a source that cannot show them would be pure noise.
        source = next(iter(columns.values()))
        are_changed = [not self.needs_cased_source or _has_case(s) for s in source]
        changed = {}
        for field, texts in columns.items():
            language = self._language or draw.languages.get(field, "")
            convert = functools.partial(self.convert, _code_of(language))
            changed[field] = [
                outside_tags(convert, text) if is_changed else text
                for text, is_changed in zip(texts, are_changed, strict=True)
            ]
        return changed


class UpperCase(_CaseChange):
    """Writes a share ``p`` of the rows in capitals; by default, in every field."""

    name = "upper_case"
    changes_all_fields = True

    def convert(self, language: str, text: str) -> str:
        if language in _TURKIC:
            text = text.replace("i", _DOTTED_CAPITAL_I)
        if language in _GREEK:
            return _GREEK_WORD.sub(_without_accents, text.upper())
        return text.upper()


class TitleCase(_CaseChange):
    """Capitalises each word of a share ``p`` of the rows; by default, in every field.

    The other letters stay as they are: "don't" becomes "Don't", and "NATO" is kept.
    """

    name = "title_case"
    changes_all_fields = True

    def convert(self, language: str, text: str) -> str:
        capitalised = _turkic_capitalised if language in _TURKIC else _capitalised
        lines = (" ".join(map(capitalised, ln.split(" "))) for ln in text.split("\n"))
        return "\n".join(lines)


class LowerCase(_CaseChange):
    """Writes a share ``p`` of the rows in lower case; by default, only the source."""

    name = "lower_case"
    needs_cased_source = False

    def convert(self, language: str, text: str) -> str:
        # `lower` would write the dot of İ as a combining mark, over the i's own dot.
        text = text.replace(_DOTTED_CAPITAL_I, "i").replace("I\u0307", "i")
        if language in _TURKIC:
            text = text.replace("I", _DOTLESS_I)
        return text.lower()


def _code_of(language: str) -> str:
    """Return ``tr`` for ``tr_TR`` or ``tr-TR``, and ``tur`` for ``tur_Latn``."""
    return re.split("[-_]", language)[0].lower()


def _has_case(text: str) -> bool:
    """Say whether most of a text's letters have case. A brand name is not enough."""
    if text.isascii() or not _CASELESS.search(text):
        return _CASED.search(text) is not None
    return len(_CASED.findall(text)) > len(_CASELESS.findall(text))


def _without_accents(word: regex.Match[str]) -> str:
    """Spell a Greek word of several capitals as it is printed."""
    letters = unicodedata.normalize("NFD", word[0])
    letters = _SPOKEN_APART.sub(rf"\1\2{_DIAERESIS}", letters)
    return unicodedata.normalize("NFC", letters.replace(_ACCENT, ""))


@functools.lru_cache(maxsize=1 << 16)
def _capitalised(word: str, capital_i: str = "I") -> str:
    """Capitalise a word's first letter, which may follow a quote or a bracket."""
    found = _FIRST_LETTER.match(word)
    if found is None:
        return word
    at = found.end() - 1
    capital = capital_i if word[at] == "i" else word[at].title()
    return f"{word[:at]}{capital}{word[at + 1 :]}"


def _turkic_capitalised(word: str) -> str:
    return _capitalised(word, _DOTTED_CAPITAL_I)
