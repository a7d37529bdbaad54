"""Text that a model must copy, and that no built-in change touches.

A typo in the source's ``{name}`` would teach a model to invent the target's.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import regex

from fairseq_ext.core.languages import UNSPACED

_TAGS = [
    r"<[^<>\s]+>|<[A-Za-z][^<>\n]*>",  # <BT>, <a href="x">
    r"__\w[\w-]*__|\[[a-z]{2,3}_[A-Za-z]{2,4}\]|>>[\w-]+<<",  # Languages.
]
_ENTITY = r"&#?\w+;"
# Chinese puts no space around an address, so its letters end one.
_LETTER = rf"[\w--[{UNSPACED}]]"
_HOST = rf"(?:[{_LETTER}\-]+\.)+"
_PATH = (
    rf"(?:[{_LETTER}\-.~:/?#@!$&'*+,;=%]|\([^\s()]*\)|\{{\w*\}}|(?<=[/=])[{UNSPACED}]+)*"
    r"(?<![.,;:!?'])"
)
_ADDRESSES = [
    rf"(?:(?<![a-zA-Z])[a-zA-Z][a-zA-Z\d+]*://|\bmailto:|(?<!{_LETTER})www\.){_PATH}",
    rf"(?<![{_LETTER}.+%\-])[{_LETTER}.+%\-]+(?:'{_LETTER}+)?@{_HOST}{_LETTER}+",
    rf"(?<![{_LETTER}.\-])(?=\w\w){_HOST}(?:com|org|net|edu|gov|info|[a-z]{{2}})"
    rf"(?!{_LETTER})(?:[/?]{_PATH})?",  # example.org/page
    r"(?<![a-zA-Z\d])@[a-zA-Z\d_]+",
]
_PLACEHOLDERS = [
    r"\{\{[^{}\n]*\}\}|\{%[^{}\n]*%\}|[$%#]?\{[^{}\n]{0,80}\}",
    r"\[\[[^\[\]\n]*\]\]|[\u2985\uff5f][^\u2986\uff60\n]*[\u2986\uff60]",
    r"\$[a-zA-Z_][a-zA-Z\d_]*\$?|%[a-zA-Z_][a-zA-Z\d_]+%(?![a-zA-Z])",
    # printf's %s, %1$d and %(count).2f, but not the German 100%ig.
    r"(?!(?<=\d)%\p{L}\p{L})%(?:\d+\$|\(\w+\))?[-+#]?\d*(?:\.\d+)?(?:ll?|z)?[a-zA-Z@]",
]
#: Numbers that hold letters. No change harms the others.
_NUMBERS = r"(?<![a-zA-Z\d])(?:0[xX][\da-fA-F]+|[0-9]+(?:\.[0-9]+)?[eE][-+]?\d+)"
_VERBATIM = regex.compile(
    f"({'|'.join([*_TAGS, _ENTITY, *_ADDRESSES, *_PLACEHOLDERS, _NUMBERS])})",
    regex.VERSION1,
)
#: Every match has one of these. Most rows have none, and are spared the slow search.
_SIGNS = re.compile(
    r"[<_\[&@{$%\u2985\uff5f:.0-9](?:(?<![:.0-9])|(?<=:)/|(?<=\.)\w|(?<=\d)[xXeE])"
)
_TAG = re.compile("|".join(_TAGS))

#: What a pattern of ``substituted`` sees for each character of a tag, of an entity such
#: as ``&amp;``, and of anything else verbatim. The last is a letter without case.
TAG, ENTITY, WORD = "\0", "\1", "\u01c3"


def split(text: str) -> list[str]:
    """Divide a text so that what is verbatim lies at the odd places."""
    return _VERBATIM.split(text) if _SIGNS.search(text) else [text]


def masked(text: str) -> str:
    """Return a text of the same length, with stand-ins for what is verbatim."""
    parts = split(text)
    for at in range(1, len(parts), 2):
        parts[at] = _stand_in(parts[at]) * len(parts[at])
    return "".join(parts)


def _stand_in(part: str) -> str:
    return TAG if _TAG.fullmatch(part) else ENTITY if part[0] == "&" else WORD


def substituted(
    pattern: regex.Pattern[str], new: Callable[[regex.Match[str]], str], text: str
) -> str:
    """Do as ``pattern.sub`` does, but let the pattern see only the masked text.

    It may look at the stand-ins, and must not include one in a match.
    """
    parts: list[str] = []
    end = 0
    for found in pattern.finditer(masked(text)):
        parts += text[end : found.start()], new(found)
        end = found.end()
    return "".join([*parts, text[end:]])
