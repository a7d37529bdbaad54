"""Finding the column that a user names, also inside objects and lists."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.formats.tables.features import ColumnName

#: The way to a nested value: keys of objects, and positions in lists.
ValuePath = tuple[str | int, ...]
_POSITION = re.compile(r"-?[0-9]{1,9}")


@functools.lru_cache(1 << 12)
def _without_case(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


@functools.lru_cache(1 << 12)
def bare(name: str) -> str:
    """Return what ``Z Mean``, ``z-mean`` and ``z_mean`` have in common."""
    return re.sub(r"(?<=[^ _-])[ _-]+(?=[^ _-])", "", _without_case(name))


def _closest_matches(wanted: str, names: Collection[str]) -> list[int]:
    for form in (str, _without_case, bare):
        if found := [at for at, name in enumerate(names) if form(name) == form(wanted)]:
            return found
    return []


def find_column(wanted: ColumnName, names: Sequence[str], where: str) -> int:
    """Return a column's position. An exact name wins over another spelling."""
    if isinstance(wanted, int):
        found = [wanted] if wanted < len(names) else []
    else:
        found = _closest_matches(wanted, names)
    if len(found) > 1:
        raise ValueError(
            f"{where}: columns {found[0]} and {found[1]} (from 0) are both named "
            f"{wanted!r}. Rename one, or choose by position"
        )
    if not found:
        raise ValueError(
            f"{where}: there is no column {wanted!r}, only {listing(names)}. Use one "
            "of these names, or a position from 0. In a recipe, `fields` names the "
            "column of each field"
        )
    return found[0]


def listing(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:30]) or "none"


def locate(name: str, value: object) -> tuple[ValuePath, object] | None:
    """Return the path to ``a.0.b`` inside a row, and the value that is there.

    A key that is itself spelled ``a.0.b`` wins. A negative position counts from the
    end of its list.
    """
    for first, rest in _splits(name):
        step: str | int
        if isinstance(value, dict):
            matches = [] if first in value else _closest_matches(first, value)
            if first not in value and len(matches) != 1:
                continue
            step = list(value)[matches[0]] if matches else first
            inner = value[step]
        elif isinstance(value, list) and _POSITION.fullmatch(first):
            step = int(first)
            try:
                inner = value[step]
            except IndexError:
                continue
        else:
            continue
        if rest is None:
            return (step,), inner
        if found := locate(rest, inner):
            return (step, *found[0]), found[1]
    return None


@functools.lru_cache(1 << 8)
def _splits(name: str) -> list[tuple[str, str | None]]:
    """Return the whole name, then its two parts around each dot."""
    dots = [at for at, letter in enumerate(name) if letter == "."]
    return [(name, None), *((name[:at], name[at + 1 :]) for at in dots)]


def dotted_names(row: Mapping[str, object]) -> Iterator[str]:
    """Yield the names that a row offers. For a list, only its first item's."""
    for name, value in row.items():
        yield name
        if isinstance(value, list) and value:
            value = {"0": value[0]}
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in dotted_names(value))


def cells_at(cells: pa.Array, path: ValuePath) -> pa.Array:
    """Follow a path into every cell of a column; null where a list is too short."""
    for step in path:
        if isinstance(step, str):
            cells = pc.struct_field(cells, [step])
            continue
        lengths = np.asarray(cells.value_lengths().fill_null(0), np.int64)
        places = np.full(len(cells), step) if step >= 0 else lengths + step
        is_absent = (places < 0) | (places >= lengths)
        starts = lengths.cumsum() - lengths
        cells = cells.flatten().take(pa.array(starts + places, mask=is_absent))
    return cells
