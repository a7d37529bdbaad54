"""What the readers of all table formats have in common."""

from __future__ import annotations

from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fairseq_ext.formats.streams import Progress
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.tables.options import TableOptions

BATCH_ROWS = 1 << 13


class Batch(NamedTuple):
    """Some rows of a file, before they are converted to the features' types.

    Attributes:
        columns: The cells of each column that was asked for; null where missing.
        lines: For each row, the line where it starts.
        untyped: The columns whose text may stand for numbers, as in CSV.
        nested: For a column that is text since its values share no type: a mask of
            the cells that are lists or objects, which are given as JSON.
    """

    columns: dict[ColumnName, pa.Array]
    lines: np.ndarray
    untyped: Collection[ColumnName] = ()
    nested: Mapping[ColumnName, np.ndarray] = {}


#: What a format's reader returns. Closing it closes the file.
Batches = Generator[Batch, None, None]


@dataclass
class Reading:
    """One pass over a file: what its reader is asked for, and what it finds out.

    Each format's reader takes a ``Reading``, and yields at least one ``Batch``.
    """

    path: Path
    options: TableOptions
    #: The columns to keep; None for all.
    wanted: Sequence[ColumnName] | None
    #: The columns that `where` tests.
    tested: Sequence[ColumnName] = ()
    #: The wanted columns that are needed only as text.
    as_text: Collection[ColumnName] = ()
    #: The wanted columns that have a default, so that a row may lack them.
    optional: Collection[ColumnName] = ()
    #: The field that each wanted column is read for.
    fields: Mapping[ColumnName, str] = field(default_factory=dict)
    skips_bad_rows: bool = False
    progress: Progress | None = None

    # The reader fills in the rest.
    #: What ``Batch.lines`` counts: lines, or the rows of Parquet and Arrow.
    unit: str = "line"
    #: The character between cells. None if the format has types of its own.
    delimiter: str | None = None
    #: The file's own names for its columns, by position.
    names: Sequence[str] = ()
    bad_rows: int = 0
    first_fault: str | None = None
    #: The lines of the bad rows that the reader has left out since its last batch.
    left_out: list[int] = field(default_factory=list)
    #: With ``keeps_blank_rows``, the number of empty lines, if all are at the end.
    empty_last_lines: int = 0

    def columns(self, names: Sequence[str]) -> list[ColumnName]:
        """Return the columns to read from a file whose own columns are ``names``."""
        self.names = names
        if self.wanted is None:
            self.wanted = list(names)
        return list(dict.fromkeys([*self.wanted, *self.tested]))

    def at(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def reject(self, fault: str, rows: int = 1) -> None:
        """Count rows as bad, or raise if they may not be skipped."""
        if not self.skips_bad_rows:
            raise ValueError(
                f"{fault}. To drop and count such rows, give `bad_rows: skip`"
            )
        self.bad_rows += rows
        self.first_fault = self.first_fault or fault

    def leave_out(self, fault: str, lines: Sequence[int]) -> None:
        """Reject rows that no batch will have. They still count as rows of the file."""
        self.reject(fault, len(lines))
        self.left_out += lines

    def empty(self) -> ValueError:
        return ValueError(
            f"{self.path} is empty. Check that it was saved or copied whole"
        )
