"""Helpers that the collators share, to turn columns of ``Rows`` into tensors."""

from __future__ import annotations

import numpy as np
import torch

from fairseq_ext.samples.rows import Rows


def long_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a copy of ``array`` as an int64 tensor."""
    return torch.from_numpy(array.astype(np.int64))


def ids_of(rows: Rows) -> np.ndarray:
    """Return the rows' ids, or their positions if they have none."""
    ids = rows.columns.get("id")
    if ids is None or (isinstance(ids, list) and None in ids):
        return np.arange(len(rows))
    return np.asarray(ids, np.int64)


def has_field(rows: Rows, field: str) -> bool:
    """Say whether the rows have a field. It is an error if only some of them do."""
    column = rows.columns.get(field)
    if not isinstance(column, list):
        return column is not None
    absent = sum(value is None for value in column)
    if 0 < absent < len(column):
        raise ValueError(
            f"{absent} of the {len(column)} rows of a batch have no {field!r}. Every "
            "corpus of a mix needs the same fields"
        )
    return not absent


def input_field(rows: Rows, *names: str) -> str:
    """Return the first of ``names`` that the rows have, or else ``names[0]``."""
    return next((name for name in names if name in rows.columns), names[0])
