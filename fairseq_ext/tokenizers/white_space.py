"""Telling whether a model's tokens can write white space, and keeping them storable."""

from __future__ import annotations

#: A model writes white space if it keeps all of this.
PROBE = "\n  \n "
#: The piece for a line break, in a model that has a piece for every byte.
LINE_BREAK_BYTE = "<0x0A>"
# How byte-level and SentencePiece-like models spell a space and a line break.
_SPELLINGS = {"\u0120": " ", "\u2581": " ", "\u010a": "\n", LINE_BREAK_BYTE: "\n"}


def spells_probe(tokens: list[str]) -> bool:
    """Say whether the tokens of ``PROBE`` have all of it, and suit a ``dict.txt``."""
    text = "".join(tokens)
    if "\n" in text:
        return False
    for spelling, character in _SPELLINGS.items():
        text = text.replace(spelling, character)
    return text.endswith(PROBE)  # The model may put a space before any text.


def line_breaks_as_bytes(tokens: list[str]) -> list[str]:
    """Spell out in byte pieces each token that no line of a ``dict.txt`` can hold."""
    spelt = []
    for token in tokens:
        if "\n" in token or "\r" in token:
            spelt += [f"<0x{b:02X}>" for b in token.replace("\u2581", " ").encode()]
        else:
            spelt.append(token)
    return spelt
