"""Samples and batches as trees of lists, tuples and dicts."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fairseq_ext.core.lengths import BARE, NO_TENSOR, Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.rows import Column, Rows, Samples

_ATOMS = (str, bytes, int, float, complex, type(None), np.generic)


def rebuilt(like: Any, values: Any) -> Any:
    """Return a list or tuple of the same kind as ``like``."""
    if hasattr(like, "_fields") and len(like) == len(values):
        return type(like)(*values)
    return tuple(values) if isinstance(like, tuple) else list(values)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a tree of the same containers, with ``function`` of each leaf."""
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, value in tree.items():
            result[key] = map_leaves(function, value)
        return result
    if isinstance(tree, (list, tuple)):
        return rebuilt(tree, [map_leaves(function, value) for value in tree])
    return function(tree)


def leaves(
    tree: Any, path: str = "", *, is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its dotted path. ``is_leaf`` may take a list for one."""
    items: Any
    if is_leaf and is_leaf(tree):
        yield path, tree
        return
    if isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, list | tuple):
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif dataclasses.is_dataclass(tree):
        items = vars(tree).items()
    else:
        yield path, tree
        return
    for key, value in items:
        yield from leaves(value, f"{path}.{key}" if path else str(key), is_leaf=is_leaf)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, _ATOMS):
        return leaf
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    try:
        return copy.deepcopy(leaf)
    except TypeError:  # It cannot be copied: an open file, say, or a lock.
        return leaf


def private_copy(sample: Any) -> Any:
    """Return a copy that can be edited in place without harm to the original."""
    return map_leaves(_copy_leaf, sample)


def _has_length(value: Any) -> bool:
    """Say whether it is a tensor, an array, or a list of numbers at any depth."""
    if not isinstance(value, list):
        return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
    first = last = value
    while isinstance(first, list) and isinstance(last, list) and first and last:
        first, last = first[0], last[-1]
    return all(isinstance(end, numbers.Number | list) for end in (first, last))


def are_atoms(values: list[Any]) -> bool:
    """Say whether all are numbers, texts or None, which have no parts to edit."""
    return all(issubclass(kind, _ATOMS) for kind in set(map(type, values)))


def transposed(samples: list[Any]) -> dict[str, list[Any]] | None:
    """Return the columns of plain dicts that have the same names, in the same order."""
    if set(map(type, samples)) != {dict}:
        return None
    names, *others = set(map(tuple, samples))
    if others or set(map(type, names)) != {str}:
        return None
    return {name: [sample[name] for sample in samples] for name in names}


def measure(samples: Samples) -> Lengths:
    """Return the first dimensions of each sample's tensors and lists of numbers.

    A sample that holds none has a length of 1.
    """
    columns: Mapping[str, Column]
    if isinstance(samples, Rows):
        columns = {"": samples.columns[BARE]} if samples.bare else samples.columns
    elif not len(samples):
        return {BARE: np.zeros(0, np.int64)}
    else:
        columns = transposed(list(samples)) or {"": list(samples)}
    lengths: Lengths = {}
    first_rows: dict[str, int] = {}
    has_length = np.zeros(len(samples), bool)
    for name, column in columns.items():
        for path, (rows, values) in _lengths_in(column, str(name)).items():
            field = path or BARE
            lengths.setdefault(field, np.zeros(len(samples), np.int64))[rows] = values
            first_rows[field] = 0 if isinstance(rows, slice) else rows[0]
            has_length[rows] = True
    if not (lengths and has_length.all()):
        others = lengths.get(NO_TENSOR, 0)
        lengths[NO_TENSOR] = np.where(has_length, others, 1).astype(np.int64)
        first_rows[NO_TENSOR] = int(has_length.argmin()) if len(samples) else 0
    # Batches are sorted by the fields in the order in which the samples show them.
    return {
        field: lengths[field] for field in sorted(lengths, key=first_rows.__getitem__)
    }


def _lengths_in(column: Column, name: str) -> dict[str, tuple[list[int] | slice, Any]]:
    """Return, by dotted path, the rows that have a length there, and those lengths."""
    if isinstance(column, Ragged):
        return {name: (slice(None), column.lengths)}
    if isinstance(column, np.ndarray):
        return {name: (slice(None), column.shape[1])} if column.ndim > 1 else {}
    found: dict[str, Any] = {}
    for row, value in enumerate([] if are_atoms(column) else column):
        for path, leaf in leaves(value, name, is_leaf=_has_length):
            if _has_length(leaf):
                rows, lengths = found.setdefault(path, ([], []))
                rows.append(row)
                lengths.append(len(leaf))
    return found


def digest(samples: Any, *, floats: bool = True) -> str:
    """Return a hash of the samples' contents that is the same in every process."""
    state = hashlib.blake2b(digest_size=8)
    for sample in samples:
        for path, leaf in leaves(sample):
            if isinstance(leaf, torch.Tensor):
                leaf = leaf.detach().cpu()
                leaf = (leaf.double() if leaf.is_floating_point() else leaf).numpy()
            if isinstance(leaf, np.ndarray):
                if leaf.dtype.kind in "iub" or (floats and leaf.dtype.kind == "f"):
                    state.update(leaf.tobytes())
                leaf = str(leaf.shape)
            elif isinstance(leaf, np.generic):
                leaf = leaf.item()
            # The repr of any other object may hold its address.
            text = repr(leaf) if isinstance(leaf, _ATOMS) else type(leaf).__name__
            state.update(f"{path}={text};".encode(errors="replace"))
    return state.hexdigest()
