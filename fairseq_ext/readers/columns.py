"""What the readers of all table formats have in common."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

#: A column's name, or its position from 0.
ColumnName = str | int
BATCH_ROWS = 1 << 13


@dataclass(frozen=True)
class TableOptions:
    """How to read a table. See ``RecordDataset``."""

    format: str | None = None
    header: bool = True
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    quoting: bool | None = None
    skip_lines: int = 0


@dataclass
class RawTable:
    """Columns of one file, as the file has them.

    Attributes:
        columns: The cells of each column that was asked for; null where missing.
        lines: For each row, the line where it starts.
        unit: What ``lines`` counts.
        delimiter: What is between cells. None if the format has types of its own.
        untyped: The columns held as text for want of a type, which may be numbers.
    """

    columns: dict[ColumnName, pa.Array]
    lines: np.ndarray
    unit: str = "line"
    untyped: Collection[ColumnName] = ()
    delimiter: str | None = None


def folded(name: str) -> str:
    """Return a name without what people vary: letter case and spacing."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def find_column(wanted: ColumnName, names: Sequence[str], where: str) -> int:
    """Return a column's position. An exact name wins over one in another case."""
    if isinstance(wanted, int):
        found = [wanted] if wanted < len(names) else []
    else:
        found = [at for at, name in enumerate(names) if name == wanted] or [
            at for at, name in enumerate(names) if folded(name) == folded(wanted)
        ]
    if len(found) > 1:
        raise ValueError(
            f"{where}: columns {found[0]} and {found[1]} (from 0) are both named "
            f"{wanted!r}. Rename one, or choose by position"
        )
    if not found:
        listing = ", ".join(f"{name!r:.40}" for name in names[:30])
        raise ValueError(
            f"{where}: there is no column {wanted!r}, only {listing}. Use one of these "
            f"names, or a position from 0 to {len(names) - 1}"
        )
    return found[0]


def joined(chunks: Sequence[pa.Array]) -> pa.Array:
    """Return the chunks as one array, in a type that holds them all."""
    if not chunks:
        return pa.array([], pa.large_string())
    tables = [pa.table({"cells": chunk}) for chunk in chunks]
    whole = pa.concat_tables(tables, promote_options="permissive").column(0)
    return whole.cast(_roomy(whole.type)).combine_chunks()


def _roomy(kind: pa.DataType) -> pa.DataType:
    """Return the type with 64-bit offsets, which one array needs beyond 2 GB."""
    if pa.types.is_dictionary(kind):
        return _roomy(kind.value_type)
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        return pa.large_list(_roomy(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _roomy(field.type)) for field in kind])
    return kind
