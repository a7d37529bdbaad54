"""TMX, the exchange format of translation memories.

A translation unit (``tu``) is a row. Its columns are its languages, its attributes
and its ``prop`` elements by type. Expat never opens a DTD unless it is given a handler
for that, and a file that declares or uses an entity of its own is refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from xml.parsers import expat

from fairseq_ext.formats.lines import MAX_LINE_CHARACTERS, read_decoded
from fairseq_ext.formats.streams import Progress, read_bytes
from fairseq_ext.formats.tables.column_names import bare, listing
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.tables.objects import Row, batches_of
from fairseq_ext.formats.tables.reading import Batches, Reading

# Inline codes hold the markup of the original document, and not its text.
_CODES = frozenset({"bpt", "ept", "it", "ph", "ut"})
# These two are matched against a code's `type`, a colon, and its markup (HTML or RTF).
_BREAK = re.compile(
    r"(?i)^(x-)?(lb|pb|cb|br|tab|(line|page|column)?[-_ ]?break):|^[^:]*:(\s+|\\[nrt])$"
    r"|</?(\w+:)?(br|hr|p|div|li|t[dhr]|h\d|tab)\b|\\(par|line|tab|page)\b|&nbsp;"
)
_STYLE = re.compile(
    r"(?i)^(x-)?(bold|color|d?ulined|font|italic|link|scap|strike|struct):"
    r"|</?(a|b|i|u|s|em|strong|span|font|su[bp]|cf|wbr)\b|\\(b|i|ul)\b|&shy;|\xad"
)
# Where a code stood, until the segment is complete. XML cannot hold these characters.
_AT_BREAK, _AT_PLACEHOLDER = "\x01", "\x02"
_NEEDS_SPACE = re.compile(
    r"(?<=[^\s\x01\x02])\x02*\x01[\x01\x02]*(?=[^\s\x01\x02])"  # A break within text.
    r"|(?<=\w)\x02+(?=\w)"  # A placeholder between two words.
)
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_LANGUAGE_ATTRIBUTE = re.compile(r"""\b(?:xml:)?lang\s*=\s*["']([^"']*)["']""")


def read_tmx(reading: Reading) -> Batches:
    units = _Units(reading)
    return batches_of(reading, units.read(), units.refuse_absent)


def _pieces(reading: Reading, progress: Progress | None) -> Iterator[str]:
    declared = _DECLARED_ENCODING.match(next(read_bytes(reading.path), b""))
    encoding = reading.options.encoding or (declared[1].decode() if declared else None)
    if declared and re.match("(?i)utf-?(16|32)", encoding or ""):
        # The declaration could be read as ASCII, so an editor has saved it as UTF-8.
        encoding = None
    return (piece for _, piece in read_decoded(reading.path, encoding, progress))


class _Units:
    """Parses a file into rows."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._parser = reading, expat.ParserCreate()
        parser = self._parser
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._open, self._close
        parser.CharacterDataHandler = self._add
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity
        self._tested = {bare(c) for c in reading.tested if isinstance(c, str)}
        self._rows: list[Row] = []
        self._languages_seen: dict[str, None] = {}
        # The unit that is being read.
        self._line = 0
        self._attributes: dict[str, str] = {}
        self._properties: dict[str, list[str]] = {}
        self._segments: list[tuple[str, str]] = []
        # The element that is being read.
        self._language = self._property = ""
        self._text: list[str] | None = None
        self._code_depth, self._code = 0, ""

    def read(self) -> Iterator[list[Row]]:
        parser, unfinished = self._parser, 0
        try:
            for piece in _pieces(self._reading, self._reading.progress):
                parser.Parse(piece)
                unfinished = 0 if self._rows else unfinished + len(piece)
                if unfinished > MAX_LINE_CHARACTERS:
                    raise expat.ExpatError("a unit is beyond the limit for a line")
                rows, self._rows = self._rows, []
                yield self._checked(rows)
            parser.Parse("", True)
            yield self._checked(self._rows)
        except expat.ExpatError as error:
            raise ValueError(
                f"{self._reading.at(parser.CurrentLineNumber)}: not valid TMX "
                f"({str(error).partition(': line')[0]}). Correct it, or export it again"
            ) from None

    def _checked(self, rows: list[Row]) -> list[Row]:
        if rows and not self._languages_seen:
            raise ValueError(
                f"{self._reading.at(rows[0][0])}: no unit has a <seg>, so there is no "
                'text. A unit needs <tuv xml:lang="de"><seg>TEXT</seg></tuv> for each '
                "language. Export the memory again with its segments"
            )
        return rows

    def refuse_absent(self, column: ColumnName, top: Row) -> None:
        languages = list(self._languages_seen)
        names = list(dict.fromkeys([*languages, *top[1]]))
        raise ValueError(
            f"{self._reading.at(top[0])}: there is no column {column!r}, only "
            f"{listing(names)}. In a recipe, give the file's own names for its "
            f"languages, as in `fields: {{source: {languages[0]:.20}, target: "
            f"{languages[-1]:.20}}}`"
        )

    def _refuse_entity(self, name: str, *_: object) -> None:
        raise ValueError(
            f"{self._reading.at(self._parser.CurrentLineNumber)}: the entity {name!r} "
            "is never expanded. Write its text in its place"
        )

    def _open(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "tu":
            self._line, self._attributes = self._parser.CurrentLineNumber, attributes
            self._properties, self._segments = {}, []
        elif tag == "tuv":  # TMX 1.1 has `lang`.
            self._language = attributes.get("xml:lang") or attributes.get("lang", "")
        elif tag in ("seg", "prop"):
            self._text, self._property = [], attributes.get("type", "")
        elif tag in _CODES:
            if not self._code_depth:
                self._code = attributes.get("type", "") + ":"
            self._code_depth += 1

    def _add(self, text: str) -> None:
        if self._code_depth:
            self._code += text
        elif self._text is not None:
            self._text.append(text)

    def _close(self, tag: str) -> None:
        if tag in _CODES:
            self._code_depth -= 1
            if not self._code_depth:
                self._add(_mark_for(tag, self._code))
        elif tag in ("seg", "prop"):
            text, self._text = _spaced("".join(self._text or ())), None
            if tag == "seg":
                self._segments.append((self._language, text))
                self._languages_seen[self._language] = None
            else:
                self._properties.setdefault(self._property, []).append(text)
        elif tag == "tu":
            self._finish_unit()

    def _finish_unit(self) -> None:
        reading, segments = self._reading, self._segments
        row: dict[str, object] = {**dict(segments), **self._attributes}
        for name, values in self._properties.items():
            # `where` tests every value of a repeated property. A field gets the first.
            tests_all = len(values) > 1 and bare(name) in self._tested
            row.setdefault(name, values if tests_all else values[0])
        row.update(segments)
        for column in (*(reading.wanted or dict(segments)), *reading.tested):
            if not isinstance(column, str):
                continue
            found = [s for s in segments if bare(s[0]) == bare(column)] or [
                s for s in segments if _primary(s[0]) == bare(column)
            ]
            if len(found) > 1:
                reading.leave_out(
                    f"{reading.at(self._line)}: this unit has {column!r} twice, as "
                    f"{found[0][0]!r} and {found[1][0]!r}. If these differ, name one "
                    "in `fields`",
                    [self._line],
                )
                return
            if found:
                row[column] = found[0][1]
            elif bare(column) in map(bare, row) and self._is_language(column):
                row[column] = None
        self._rows.append((self._line, row))

    def _is_language(self, column: str) -> bool:
        """Say whether a name means a language, though an attribute has it too.

        In ``<tu id="18">``, the attribute must not pass for Indonesian.
        """
        name = bare(column)
        if len(name) > 3:  # No language has such a code, without its region.
            return False
        is_attribute = name in map(bare, self._attributes)
        # A recipe asks for its languages as text, whether or not the file has them.
        if len(name) == 2 and is_attribute and column in self._reading.as_text:
            return True
        return name in self._all_languages

    @cached_property
    def _all_languages(self) -> set[str]:
        """The languages of the whole file, which takes another pass over it."""
        languages: set[str] = set()
        tail = ""
        for piece in _pieces(self._reading, None):
            languages.update(map(_primary, _LANGUAGE_ATTRIBUTE.findall(tail + piece)))
            tail = (tail + piece)[-100:]
        return languages


def _mark_for(tag: str, code: str) -> str:
    """Return what an inline code leaves in the text. A style leaves nothing."""
    if _BREAK.search(code):
        return _AT_BREAK
    return _AT_PLACEHOLDER if tag == "ph" and not _STYLE.search(code) else ""


def _spaced(text: str) -> str:
    """Put a space at each break, and at each placeholder that stands between words."""
    if _AT_BREAK not in text and _AT_PLACEHOLDER not in text:
        return text
    text = _NEEDS_SPACE.sub(" ", text)
    return text.replace(_AT_BREAK, "").replace(_AT_PLACEHOLDER, "")


def _primary(language: str) -> str:
    """Return the ``de`` of ``de-AT``."""
    return language.replace("_", "-").partition("-")[0].strip().lower()
