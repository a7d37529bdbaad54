"""Rows of text from one file: its lines, or the cells of one of its columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from fairseq_ext.cache.file_digests import file_digest, unchanged_check
from fairseq_ext.formats.lines import lines_array, read_blocks
from fairseq_ext.formats.streams import Progress

#: Values that JSON can hold.
Content = list[object]


class Text(ABC):
    """One file's rows of text, to be tokenised, hashed or counted."""

    file: Path

    @property
    def has_line_breaks(self) -> bool:
        return False

    @property
    @abstractmethod
    def content(self) -> Content:
        """Stands for the text in cache keys: it changes whenever the rows do."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The total of the amounts that ``blocks`` reports as its progress."""

    @abstractmethod
    def blocks(self, progress: Progress | None = None) -> Iterator[pa.Array]:
        """Yield the rows as arrays of large strings, about a megabyte at a time."""

    @abstractmethod
    def locate(self, row: int) -> str:
        """Return a row's file and line."""


class FileText(Text):
    """A row for every line of a file."""

    def __init__(self, file: Path, encoding: str | None = None) -> None:
        self.file, self._encoding = file, encoding
        self._check_unchanged = unchanged_check(file)

    @cached_property
    def content(self) -> Content:
        return [[file_digest(self.file)], self._encoding]

    @property
    def size(self) -> int:
        return self.file.stat().st_size

    def blocks(self, progress: Progress | None = None) -> Iterator[pa.Array]:
        blocks = read_blocks(self.file, encoding=self._encoding, progress=progress)
        yield from map(lines_array, blocks)
        self._check_unchanged()

    def locate(self, row: int) -> str:
        return f"{self.file}, line {row + 1}"
