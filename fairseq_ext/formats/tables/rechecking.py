"""Deciding whether an entry that an older reader wrote holds what today's would give.

Readers before revision 1 wrote a JSON list or object, and NaN, as text; respelled JSON
numbers; tested lists in ``where`` as text; and misread some TMX. CSV was not affected.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.cache.file_digests import remembered
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.formats.tables.cell_types import BYTES, TEXT
from fairseq_ext.formats.tables.parts import TablePart
from fairseq_ext.formats.tables.writer import READER_REVISION, TableReader

# Checking this much takes about as long as writing down the answer would.
_SMALL_BYTES = 1 << 16
# What a list, an object, a float or NaN looked like once it had been made text.
_DOUBTFUL = (
    r'^(\[([\]"\[{0-9-]|true|false|null|NaN|Inf).*|\{["}].*|NaN|nan|-?Infinity'
    r"|-?[0-9]+[.e][0-9e+-]+)$"
)


def is_current(part: TablePart, readers: Sequence[TableReader]) -> bool:
    """Say whether an entry may be used. ``readers`` has one for each of its files.

    A look at the entry's own cells usually settles it. If they leave a doubt, the
    files are read once more and compared. The answer for large files is cached.
    """
    formats = {reader.options.format for reader in readers}
    if part.notes.revision == READER_REVISION or formats <= {"csv", "tsv"}:
        return True

    def verdict() -> str:
        has_where = any(reader.rules.where for reader in readers)
        is_doubtful = has_where or "tmx" in formats or _has_doubtful_cells(part)
        return "misread" if is_doubtful and not _reads_alike(part, readers) else "sound"

    if sum(reader.file.stat().st_size for reader in readers) <= _SMALL_BYTES:
        return verdict() == "sound"
    key = digest("table", part.folder.name, READER_REVISION)
    return remembered(key, verdict) == "sound"


def _has_doubtful_cells(part: TablePart) -> bool:
    for field in part.schema.names:
        for cells in part.blocks(field):
            while pa.types.is_large_list(cells.type):
                cells = cells.flatten()
            if cells.type not in (TEXT, BYTES):
                break
            if pc.any(pc.match_substring_regex(cells, _DOUBTFUL)).as_py():
                return True
    return False


def _reads_alike(part: TablePart, readers: Sequence[TableReader]) -> bool:
    start = 0
    for reader, rows in zip(readers, part.counts, strict=True):
        comparison = _Comparison(part.table.slice(start, rows))
        try:
            reader.read(comparison.restart)
        except ValueError:  # Building the entry again will report it.
            return False
        if not comparison.is_equal or comparison.rows != rows:
            return False
        start += rows
    return True


class _Comparison:
    """Takes a file's rows in place of an entry, and compares them with stored ones."""

    def __init__(self, stored: pa.Table) -> None:
        self._stored, self.rows, self.is_equal = stored, 0, True

    def restart(self) -> contextlib.nullcontext[_Comparison]:
        self.rows, self.is_equal = 0, True
        return contextlib.nullcontext(self)

    def add(self, table: pa.Table, lines: np.ndarray) -> None:
        if len(table):
            self.is_equal &= table.equals(self._stored.slice(self.rows, len(table)))
        self.rows += len(table)
