"""The base classes of tokenizers."""

from __future__ import annotations

import hashlib
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.extras import import_extra
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.tokenizers.schemes import Scheme

UNKNOWN = "<unk>"
WORD_START = "\u2581"


class WordTokens(NamedTuple):
    """Words that were tokenised one by one, and when their tokens hold in a line too.

    A line's tokens are those of its words if every word's ``slack`` is greater than
    the sum of the words' ``cost``. Any other line must be tokenised whole.
    """

    #: Positions in the tokenizer's ``symbols()``.
    pieces: Ragged
    #: Each word's negated score. It adds to the rounding error of a line's score.
    cost: np.ndarray
    #: The greatest cost of a line in which rounding cannot change the word's tokens.
    slack: np.ndarray
    #: Tokens that the model lacks. Their positions follow those of ``symbols()``.
    others: Sequence[str] = ()


class Tokenizer:
    """Splits lines into tokens. A subclass defines ``split`` and ``key``.

    Attributes:
        key: Its part of a cache key, which changes whenever the tokens would. With
            None, text is tokenised again in every run.
        holds_gil: Whether it takes processes, not threads, to use several cores.
        files: The files that it read from a folder, which a checkpoint must hold.
        scheme: The marks by which its output can be told from raw text, if any.
    """

    key: str | None = None
    holds_gil = True
    files: tuple[Path, ...] = ()
    scheme: Scheme | None = None

    def split(self, lines: list[str]) -> list[list[str]]:
        """Return the tokens of each line."""
        raise NotImplementedError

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

    @property
    def writes_white_space(self) -> bool:
        """Whether it has tokens for line breaks and for any run of spaces."""
        return False

    def split_exactly(
        self, texts: list[str], *, continues: bool = False
    ) -> list[list[str]]:
        """Like ``split``, but one that ``writes_white_space`` keeps all of that.

        Args:
            continues: Whether each text follows another in its row, so that it must
                not get the space which some models put before a row's first word.
        """
        return self.split(texts)

    def join_exactly(self, tokens: list[str]) -> str:
        """Undo ``split_exactly``. Unlike ``join``, it may return several lines."""
        return self.join(tokens)

    @property
    def word_tokenizer(self) -> Callable[[list[str]], WordTokens] | None:
        """A function that tokenises words one by one, if the model allows that."""
        return None

    def join(self, tokens: list[str]) -> str:
        """Return the text that tokens stand for."""
        return " ".join(tokens)

    def readable(self, tokens: list[str]) -> str:
        """Return tokens for a person to read: as they are, unless they are numbers."""
        return " ".join(tokens)

    def is_tokenized(self, line: str) -> bool:
        """Say whether a line is plainly this tokenizer's output, and not raw text."""
        is_marked = self.scheme is not None and self.scheme.marks(line)
        return is_marked and self.could_give(line.split())

    def could_give(self, tokens: list[str]) -> bool:
        """Say whether tokens that have its scheme's marks may be its own output."""
        return True

    def check_dictionary(self, symbols: Sequence[str]) -> None:
        """Raise if a dictionary would take this tokenizer's tokens for other text."""

    def side(self, field: str, language: str | None = None) -> Tokenizer:
        """Return the tokenizer for one field, whose text is in ``language``."""
        return self

    def symbols(self) -> Sequence[str]:
        """Return all of its tokens, if it has a list of them."""
        return ()

    def pieces(self, symbols: Sequence[str]) -> Sequence[str]:
        """Return symbols as the model spells them, which differs if they are ids."""
        return symbols

    def word_starts(self, symbols: Sequence[str]) -> list[bool] | None:
        """Mark the symbols that can begin a word; None if it has no such rule."""
        return None


class SpacedTokenizer(Tokenizer):
    """Does what one of fairseq's encoders and ``fairseq-preprocess`` do together.

    A line is stripped, written as tokens with spaces between them, and split on any
    white space. So no token holds white space, even if the encoder's did.
    """

    def spaced(self, lines: list[str]) -> list[str]:
        """Return each stripped line as tokens with spaces between them."""
        raise NotImplementedError

    def split(self, lines: list[str]) -> list[list[str]]:
        return [row.split() for row in self.spaced([line.strip() for line in lines])]

    def split_array(self, lines: pa.Array) -> pa.Array:
        rows = self.spaced([line.strip() for line in lines.to_pylist()])
        return pc.utf8_split_whitespace(pa.array(rows, pa.large_string()))


def read_model(path: PathLike, what: str, advice: str = "") -> tuple[Path, bytes, str]:
    """Return a file's absolute path, its content and a digest of that."""
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        fault = "is a folder" if file.is_dir() else "does not exist"
        raise FileNotFoundError(
            f"{what} {file} {fault}. {advice or 'Give the path of the file'}"
        )
    content = file.read_bytes()
    return file, content, hashlib.sha256(content).hexdigest()


def library(module: str, extra: str) -> ModuleType:
    return import_extra(module, extra, needed_by="this tokenizer")
