"""The text that a source was tokenised from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fairseq_ext.formats.origin import Origin
from fairseq_ext.formats.texts import Text
from fairseq_ext.tokenizers.encoder import Encoder, TextKind


class Texts(NamedTuple):
    """The text of one field, file by file."""

    parts: Sequence[Text]
    #: Gives each row's file and line. Without it, the rows are the files' lines.
    origin: Origin | None = None
    #: Whether a row is a document, with ``</s>`` after each of its lines.
    split_lines: bool = False
    kind: TextKind = TextKind.LINE


class RawText:
    """A dataset's text and encoder. Only building needs them, so workers get None."""

    def __init__(self, texts: Texts, encoder: Encoder) -> None:
        self.texts, self.encoder = texts, encoder

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
