"""Ways to cut a line into tokens."""

from __future__ import annotations

import hashlib
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.files import PathLike
from fairseq_ext.readers.fingerprint import digest, function_key

UNKNOWN = "<unk>"
WORD_START = "\u2581"


class Tokenizer:
    """Cuts lines into tokens. A subclass defines ``split`` and ``key``.

    Attributes:
        key: A text that changes whenever the tokens would. None if there is no
            telling; the text is then tokenised again in every run.
        holds_gil: Whether it takes processes, not threads, to use several cores.
        files: The files that it read from a folder, which a checkpoint must hold.
    """

    key: str | None = None
    holds_gil = True
    files: tuple[Path, ...] = ()

    def split(self, lines: list[str]) -> list[list[str]]:
        """Return the tokens of each line."""
        raise NotImplementedError

    def join(self, tokens: list[str]) -> str:
        """Return the text that tokens stand for."""
        return " ".join(tokens)

    def is_cut(self, line: str) -> bool:
        """Say whether a line is plainly this tokenizer's output, and not raw text."""
        return False

    def side(self, field: str) -> Tokenizer:
        """Return the tokenizer for ``source`` or for ``target``."""
        return self

    def split_array(self, lines: pa.Array) -> pa.Array:
        """Return ``split`` as an Arrow list array, in which "" is not a token."""
        rows = self.split(lines.to_pylist())
        if len(rows) != len(lines):
            raise ValueError(f"got {len(rows)} rows of tokens for {len(lines)} lines")
        for row in rows:
            # Arrow would take a string for a list of its characters.
            if not isinstance(row, (list, tuple)):
                raise TypeError(f"expected a list of tokens, got {reprlib.repr(row)}")
        tokens = pa.array(rows, pa.large_list(pa.large_string()))
        if tokens.values.null_count:
            raise TypeError("expected tokens that are strings, got None")
        return tokens


class SpaceTokenizer(Tokenizer):
    """Splits on what ``str.split`` takes for white space, as fairseq does."""

    key = "space"
    holds_gil = False

    def split(self, lines: list[str]) -> list[list[str]]:
        return [line.split() for line in lines]

    def split_array(self, lines: pa.Array) -> pa.Array:
        return pc.utf8_split_whitespace(lines)


class DelimiterTokenizer(Tokenizer):
    """Splits on one string. Spaces around a token, and empty tokens, are dropped."""

    holds_gil = False

    def __init__(self, delimiter: str) -> None:
        if not isinstance(delimiter, str) or not delimiter:
            raise ValueError(f"delimiter must be a non-empty string, not {delimiter!r}")
        self.delimiter = delimiter
        self.key = digest("delimiter", delimiter)

    def split(self, lines: list[str]) -> list[list[str]]:
        rows = (map(str.strip, line.split(self.delimiter)) for line in lines)
        return [[token for token in row if token] for row in rows]

    def split_array(self, lines: pa.Array) -> pa.Array:
        rows = pc.split_pattern(lines, self.delimiter)
        return type(rows).from_arrays(
            rows.offsets, pc.utf8_trim_whitespace(rows.values)
        )


class FunctionTokenizer(Tokenizer):
    """Calls a function from a line to its tokens."""

    def __init__(self, function: Callable[[str], list[str]]) -> None:
        self.function = function

    @property
    def key(self) -> str | None:  # type: ignore[override]
        return function_key(self.function)

    def split(self, lines: list[str]) -> list[list[str]]:
        return [self.function(line) for line in lines]


class SentencePieceTokenizer(Tokenizer):
    """Cuts lines into the pieces of a SentencePiece model.

    A literal ``<unk>`` stays whole, so that it becomes the unknown token.
    """

    def __init__(self, path: PathLike) -> None:
        import sentencepiece

        self.path = Path(path).expanduser().absolute()
        if not self.path.is_file():
            raise FileNotFoundError(
                f"the SentencePiece model {self.path} does not exist. Make it with "
                "`fairseq-ext vocab --sentencepiece N`, or use the tokenizer `space`"
            )
        model = self.path.read_bytes()
        self.processor = sentencepiece.SentencePieceProcessor()
        try:
            self.processor.LoadFromSerializedProto(model)
        except (RuntimeError, OSError, ValueError):
            raise ValueError(
                f"{self.path} is not a SentencePiece model, or is damaged. Give the "
                ".model file that training wrote, not the .vocab file"
            ) from None
        self.key = digest("sentencepiece", hashlib.sha256(model).hexdigest())

    def split(self, lines: list[str]) -> list[list[str]]:
        rows: list[list[str]] = self.processor.encode(
            lines, out_type=str, num_threads=1
        )
        for number, line in enumerate(lines):
            if UNKNOWN in line:
                rows[number] = self._split_around_unknown(line)
        return rows

    def join(self, tokens: list[str]) -> str:
        # The library hands on a piece that it lacks as it is, but respells <unk>.
        pieces = ["\0" if token == UNKNOWN else token for token in tokens if token]
        text: str = self.processor.decode_pieces(pieces) if pieces else ""
        return text.replace("\0", UNKNOWN).replace(WORD_START, " ").strip()

    def is_cut(self, line: str) -> bool:
        return WORD_START in line

    def _split_around_unknown(self, line: str) -> list[str]:
        pieces: list[str] = []
        for number, part in enumerate(line.split(UNKNOWN)):
            row = self.processor.encode(part, out_type=str)
            if number:
                pieces.append(UNKNOWN)
                # Text that touches <unk>, as in "<unk>,", starts no new word.
                if row[:1] == [WORD_START] and not part[0].isspace():
                    del row[0]
            pieces += row
        return pieces


class _ForeignTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        key = getattr(tokenizer, "key", None)
        self.key = None if key is None else digest("object", str(key))

    def split(self, lines: list[str]) -> list[list[str]]:
        return list(self._tokenizer.split(lines))


def make_tokenizer(spec: object = None, *, delimiter: str | None = None) -> Tokenizer:
    """Return the tokenizer that ``spec`` stands for.

    Args:
        spec: None or ``"space"``; the path of a SentencePiece model; a function
            from a line to its tokens; or an object with ``split(lines)`` and
            ``key``, as :class:`Tokenizer` has.
        delimiter: Split on this string. Not together with ``spec``.
    """
    if delimiter is not None:
        if spec is not None:
            raise ValueError("give a tokenizer or a delimiter, not both")
        return DelimiterTokenizer(delimiter)
    if spec is None or spec == "space":
        return SpaceTokenizer()
    if isinstance(spec, Tokenizer):
        return spec
    if isinstance(spec, (str, os.PathLike)):
        return SentencePieceTokenizer(spec)
    if callable(getattr(spec, "split", None)) and not isinstance(spec, bytes):
        return _ForeignTokenizer(spec)
    if callable(spec):
        return FunctionTokenizer(spec)
    raise TypeError(
        "tokenizer must be 'space', the path of a SentencePiece model, a function or "
        f"an object with split(lines), not {reprlib.repr(spec)}"
    )
