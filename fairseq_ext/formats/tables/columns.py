"""What the readers of all table formats have in common."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.formats.streams import Progress
from fairseq_ext.formats.tables.features import ColumnName
from fairseq_ext.formats.tables.options import TableOptions

BATCH_ROWS = 1 << 13
TEXT = pa.large_string()


class Batch(NamedTuple):
    """Some rows of a file, as the file has them.

    Attributes:
        columns: The cells of each column that was asked for; null where missing.
        lines: For each row, the line where it starts.
        untyped: The columns held as text for want of a type, which may be numbers.
    """

    columns: dict[ColumnName, pa.Array]
    lines: np.ndarray
    untyped: Collection[ColumnName] = ()


@dataclass
class Reading:
    """One pass over a file: what its reader is asked for, and what it finds out.

    A reader is a function from this to at least one ``Batch``.
    """

    path: Path
    options: TableOptions
    #: The columns to keep; None for all.
    wanted: Sequence[ColumnName] | None
    #: Further columns, which are only tested.
    tested: Sequence[ColumnName] = ()
    #: Those that are wanted only as text.
    as_text: Collection[ColumnName] = ()
    #: Those that a row may lack.
    optional: Collection[ColumnName] = ()
    skips_bad_rows: bool = False
    progress: Progress | None = None

    #: What ``Batch.lines`` counts.
    unit: str = "line"
    #: What is between cells. None if the format has types of its own.
    delimiter: str | None = None
    #: Says which line was taken as the header, if nothing shows that it is one.
    header_note: str | None = None
    bad_rows: int = 0
    first_fault: str | None = None

    def columns(self, names: Sequence[str]) -> list[ColumnName]:
        """Return the columns to read from a file that has these."""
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

    def empty(self) -> ValueError:
        return ValueError(
            f"{self.path} is empty. Check that it was saved or copied whole"
        )


@functools.lru_cache(1 << 12)
def folded(name: str) -> str:
    """Return a name without letter case and surplus spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


@functools.lru_cache(1 << 12)
def bare(name: str) -> str:
    """Return what ``Z Mean``, ``z-mean`` and ``z_mean`` have in common."""
    return re.sub(r"(?<=[^ _-])[ _-]+(?=[^ _-])", "", folded(name))


def _nearest(wanted: str, names: Collection[str]) -> list[int]:
    for form in (str, folded, bare):
        if found := [at for at, name in enumerate(names) if form(name) == form(wanted)]:
            return found
    return []


def find_column(wanted: ColumnName, names: Sequence[str], where: str) -> int:
    """Return a column's position. An exact name wins over another spelling."""
    if isinstance(wanted, int):
        found = [wanted] if wanted < len(names) else []
    else:
        found = _nearest(wanted, names)
    if len(found) > 1:
        raise ValueError(
            f"{where}: columns {found[0]} and {found[1]} (from 0) are both named "
            f"{wanted!r}. Rename one, or choose by position"
        )
    if not found:
        listing = ", ".join(f"{name!r:.40}" for name in names[:30])
        raise ValueError(
            f"{where}: there is no column {wanted!r}, only {listing}. Use one of these "
            "names, or a position from 0"
        )
    return found[0]


def path_to(name: str, row: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return the keys that lead to ``a.b`` in nested dicts. A key ``a.b`` wins."""
    if name in row:
        return (name,)
    for outer, inner in _splits(name):
        found = (
            [outer] if outer in row else [list(row)[n] for n in _nearest(outer, row)]
        )
        if len(found) != 1:
            continue
        if inner is None:
            return (found[0],)
        if isinstance(row[found[0]], dict) and (rest := path_to(inner, row[found[0]])):
            return (found[0], *rest)
    return None


@functools.lru_cache(1 << 8)
def _splits(name: str) -> list[tuple[str, str | None]]:
    dots = [at for at, letter in enumerate(name) if letter == "."]
    return [(name, None), *((name[:at], name[at + 1 :]) for at in dots)]


def dotted_names(row: Mapping[str, Any]) -> Iterator[str]:
    for name, value in row.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in dotted_names(value))


def is_blank(cells: pa.Array) -> np.ndarray:
    """Mark the text cells that are null, empty or all white space."""
    blank = pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells))
    return np.asarray(blank.fill_null(True))


def widened(*kinds: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of all these, if there is one."""
    schemas = [pa.schema({"cells": kind}) for kind in kinds]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def roomy(kind: pa.DataType) -> pa.DataType:
    """Return the plain type with 64-bit offsets, which an array needs beyond 2 GB."""
    if pa.types.is_dictionary(kind):
        return roomy(kind.value_type)
    if kind in (pa.string(), pa.string_view()):
        return TEXT
    if kind in (pa.binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        return pa.large_list(roomy(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, roomy(field.type)) for field in kind])
    return kind
