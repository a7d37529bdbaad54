"""TMX, the exchange format of translation memories.

A translation unit (``tu``) is a row. Its columns are its languages, its attributes
and its ``prop`` elements by type. Expat never opens a DTD unless it is given a handler
for that, and a file that declares or uses an entity of its own is refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from xml.parsers import expat

from fairseq_ext.formats.lines import MAX_LINE_CHARACTERS, read_decoded
from fairseq_ext.formats.streams import read_bytes
from fairseq_ext.formats.tables.columns import Batch, Reading, bare
from fairseq_ext.formats.tables.objects import Row, batches_of

# These hold the markup of the original document, and not its text.
_CODES = frozenset({"bpt", "ept", "it", "ph", "ut"})
_DECLARED = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


def read_tmx(reading: Reading) -> Iterator[Batch]:
    return batches_of(reading, _Units(reading).read())


class _Units:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._parser = reading, expat.ParserCreate()
        parser = self._parser
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._open, self._close
        parser.CharacterDataHandler = self._add
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity
        self._rows: list[Row] = []
        self._line, self._codes = 0, 0
        self._row: dict[str, Any] = {}
        self._segments: list[tuple[str, str]] = []
        self._language = self._property = ""
        self._text: list[str] | None = None

    def read(self) -> Iterator[list[Row]]:
        path, parser, unfinished = self._reading.path, self._parser, 0
        declared = _DECLARED.match(next(read_bytes(path), b""))
        encoding = self._reading.options.encoding or (declared and declared[1].decode())
        if declared and re.match("(?i)utf-?(16|32)", encoding or ""):
            encoding = None  # It could be read as ASCII, so it has been saved anew.
        pieces = read_decoded(path, encoding or None, self._reading.progress)
        try:
            for _, piece in pieces:
                parser.Parse(piece)
                unfinished = 0 if self._rows else unfinished + len(piece)
                if unfinished > MAX_LINE_CHARACTERS:
                    raise expat.ExpatError("a unit is beyond the limit for a line")
                rows, self._rows = self._rows, []
                yield rows
            parser.Parse("", True)
            yield self._rows
        except expat.ExpatError as error:
            raise ValueError(
                f"{self._reading.at(parser.CurrentLineNumber)}: not valid TMX "
                f"({str(error).partition(': line')[0]}). Correct it, or export it again"
            ) from None

    def _refuse_entity(self, name: str, *_: object) -> None:
        raise ValueError(
            f"{self._reading.at(self._parser.CurrentLineNumber)}: the entity {name!r} "
            "is never expanded. Write its text in its place"
        )

    def _open(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "tu":
            self._line = self._parser.CurrentLineNumber
            self._row, self._segments = attributes, []
        elif tag == "tuv":  # TMX 1.1 has `lang`.
            self._language = attributes.get("xml:lang") or attributes.get("lang", "")
        elif tag in ("seg", "prop"):
            self._text, self._property = [], attributes.get("type", "")
        self._codes += tag in _CODES

    def _add(self, text: str) -> None:
        if self._text is not None and not self._codes:
            self._text.append(text)

    def _close(self, tag: str) -> None:
        self._codes -= tag in _CODES
        if tag in ("seg", "prop"):
            text, self._text = "".join(self._text or ()), None
            if tag == "seg":
                self._segments.append((self._language, text))
            else:
                self._row.setdefault(self._property, text)
        elif tag == "tu":
            self._finish()
            self._row = {}

    def _finish(self) -> None:
        reading, row = self._reading, {**dict(self._segments), **self._row}
        row.update(self._segments)
        for name in (*(reading.wanted or dict(self._segments)), *reading.tested):
            if not isinstance(name, str):
                continue
            found = [s for s in self._segments if bare(s[0]) == bare(name)] or [
                s for s in self._segments if _primary(s[0]) == bare(name)
            ]
            if len(found) > 1:
                reading.reject(
                    f"{reading.at(self._line)}: this unit has {name!r} twice, as "
                    f"{found[0][0]!r} and {found[1][0]!r}. If these differ, name one "
                    "in `fields`"
                )
                return
            if found:
                row[name] = found[0][1]
        self._rows.append((self._line, row))


def _primary(language: str) -> str:
    """Return the ``de`` of ``de-AT``."""
    return language.replace("_", "-").partition("-")[0].strip().lower()
