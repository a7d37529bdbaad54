"""What each language needs: spaces, a BLEU tokenizer, and rules for case and Moses."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

import regex


class Language(NamedTuple):
    """How a language is written."""

    #: Its shortest ISO 639 code, by which Moses chooses its rules.
    code: str
    #: Whether it has spaces between words, and between sentences.
    spaces_words: bool = True
    spaces_sentences: bool = True
    #: The name of sacreBLEU's tokenizer for it.
    bleu: str = "13a"
    #: "turkic" if the capital of i is İ; "greek" if capitals lose their accents.
    case: str = ""


#: The languages that need something special, each with its other codes.
_SPECIAL = {
    Language("zh", False, False, "zh"): "zho chi cmn cn wuu lzh",
    Language("yue", False, False, "zh"): "",
    Language("ja", False, False, "ja-mecab"): "jpn jp",
    Language("th", False, bleu="char"): "tha",
    Language("lo", False, bleu="char"): "lao",
    Language("km", False, bleu="char"): "khm",
    Language("my", False, bleu="char"): "mya bur",
    Language("bo", False, bleu="char"): "bod tib",
    Language("dz", False, bleu="char"): "dzo",
    Language("tr", case="turkic"): "tur",
    Language("az", case="turkic"): "aze azj",
    Language("crh", case="turkic"): "",
    Language("el", case="greek"): "ell gre",
}
#: The codes of others. Moses has rules for most, but finds them only by the first.
_PLAIN = """
    ar,ara,arb as,asm bg,bul bn,ben ca,cat cs,ces,cze da,dan de,deu,ger en,eng es,spa
    et,est,ekk fa,fas,per,pes fi,fin fr,fra,fre ga,gle gu,guj he,heb,iw hi,hin hu,hun
    id,ind is,isl,ice it,ita kn,kan ko,kor lt,lit lv,lav,lvs ml,mal mni mr,mar
    nl,nld,dut or,ori,ory pa,pan pl,pol pt,por ro,ron,rum ru,rus sk,slk,slo sl,slv
    sv,swe ta,tam tdt te,tel uk,ukr vi,vie
"""
_BY_CODE = {
    code: Language(codes.split(",")[0])
    for codes in _PLAIN.split()
    for code in codes.split(",")
} | {
    code: language
    for language, others in _SPECIAL.items()
    for code in (language.code, *others.split())
}

#: The scripts without spaces, for a class of the `regex` module, by their language.
_SCRIPTS = {
    "zh": r"\p{Han}",
    "ja": r"\p{Hiragana}\p{Katakana}\u30fc",
    "th": r"\p{Thai}",
    "lo": r"\p{Lao}",
    "km": r"\p{Khmer}",
    "my": r"\p{Myanmar}",
    "bo": r"\p{Tibetan}",
}
#: The characters that have no space between words.
UNSPACED = "".join(_SCRIPTS.values())
#: Those that have none between sentences either, with their full-width punctuation.
CJK = rf"{_SCRIPTS['zh']}{_SCRIPTS['ja']}\u3001-\u303f\uff01-\uff65"
_LETTERS = regex.compile(
    "|".join(f"(?P<{code}>[{script}])" for code, script in _SCRIPTS.items())
    + rf"|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+",
    regex.VERSION1,
)
#: Text in Chinese characters is Japanese if over this share of it is kana.
_LEAST_KANA = 0.1


def language_of(code: str | None) -> Language | None:
    """Return the language of a code such as ``zh``, ``zh_CN`` or ``zho_Hans``.

    It is None for a code that the table lacks, such as ``src``. The script of the text
    must then decide.
    """
    first, *others = re.split("[-_]", (code or "").lower())
    language = _BY_CODE.get(first)
    if language and not language.spaces_words and "latn" in others:
        return Language(language.code)  # Pinyin and the like have spaces.
    return language


def language_by_script(texts: Iterable[str]) -> Language:
    """Return a language that is written as most of some text is.

    A word of a script with spaces counts as much as one character of a script without.
    """
    counts = collections.Counter(
        found.lastgroup for text in texts for found in _LETTERS.finditer(text)
    )
    if counts["ja"] > _LEAST_KANA * (counts["ja"] + counts["zh"]):
        counts["ja"] += counts.pop("zh", 0)
    code = max([None, *_SCRIPTS], key=counts.__getitem__)
    return _BY_CODE[code or "en"]
