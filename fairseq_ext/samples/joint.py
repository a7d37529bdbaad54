"""Many batches collated as one, and divided only as they are handed out.

A *joint batch* has the keys of a batch, and its values stand for all the batches:

- a tensor has an entry for each row;
- a list has a value for each batch;
- ``Padded`` has a matrix for each batch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fairseq_ext.core.ragged import Ragged, dtype_holding, offsets_of, ranges, slices
from fairseq_ext.samples.rows import Rows, Samples


class Cuts:
    """How consecutive rows are divided into batches, none of which is empty."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        bounds = [0, *itertools.accumulate(sizes)]
        #: Each batch's first row, and the row after its last.
        self.spans = list(itertools.pairwise(bounds))
        self.starts = np.array(bounds[:-1])

    def sums(self, values: np.ndarray) -> list[int]:
        """Return each batch's sum of a number that every row has."""
        return list(np.add.reduceat(values, self.starts, dtype=np.int64).tolist())


class Padded(NamedTuple):
    """A matrix for each batch, kept in the tokens' narrow dtype until it is used."""

    #: The cells of all the matrices, row after row.
    cells: np.ndarray
    shapes: list[tuple[int, int]]
    #: The dtype of the tensors.
    dtype: Any = np.int64

    @classmethod
    def of(
        cls,
        tokens: Ragged,
        cuts: Cuts,
        pad: float,
        *,
        left: bool = False,
        width: int = 0,
        multiple: int = 1,
    ) -> Padded:
        """Pad each batch to its longest row or to ``width``, then to a ``multiple``."""
        tokens, dtype = tokens.compact(), tokens.data.dtype
        lengths, narrow = tokens.lengths, dtype
        if dtype.kind in "iu":
            narrow, dtype = dtype_holding(dtype, int(pad)), np.dtype(np.int64)
        widths = np.maximum.reduceat(lengths, cuts.starts, dtype=np.int64)
        if width or multiple > 1:
            widths = np.maximum(widths, width)
            widths += -widths % multiple
        cells_by_row, listed = widths.repeat(cuts.sizes), widths.tolist()
        gaps = cells_by_row - lengths
        # Each row is read with its neighbours' tokens, which the padding then covers.
        margin = np.zeros(max(listed), narrow)
        data = np.concatenate([margin, tokens.data.astype(narrow, copy=False), margin])
        firsts = tokens.starts + (len(margin) - gaps if left else len(margin))
        matrices = [
            slices(data, firsts[start:stop], own)
            for (start, stop), own in zip(cuts.spans, listed, strict=True)
        ]
        cells = np.concatenate(matrices, axis=None)
        row_ends = np.add.accumulate(cells_by_row)
        cells[ranges(row_ends - (cells_by_row if left else gaps), gaps)] = pad
        return cls(cells, list(zip(cuts.sizes, listed, strict=True)), dtype)

    def row_bounds(self) -> np.ndarray:
        """Return where each row starts in ``cells``, then the end."""
        heights, widths = zip(*self.shapes, strict=True)
        return offsets_of(np.array(widths).repeat(heights))

    def tensors(self) -> Iterator[torch.Tensor]:
        cells, dtype, stop = self.cells, self.dtype, 0
        for height, width in self.shapes:
            start, stop = stop, stop + height * width
            matrix = cells[start:stop].reshape(height, width)
            yield torch.from_numpy(matrix.astype(dtype))


def can_join(samples: Samples) -> bool:
    """Say whether samples are arrays alone, so that all their batches are alike."""
    return isinstance(samples, Rows) and not any(
        isinstance(column, list) for column in samples.columns.values()
    )


def divided(joint: Any, cuts: Cuts) -> Iterator[Any]:
    """Yield the batches of a joint batch. Each has memory of its own."""
    if isinstance(joint, Padded):
        return joint.tensors()
    if isinstance(joint, torch.Tensor):
        rows = joint.numpy()
        return (torch.from_numpy(rows[start:stop].copy()) for start, stop in cuts.spans)
    if isinstance(joint, dict):
        parts = {key: divided(value, cuts) for key, value in joint.items()}
        return ({key: next(own) for key, own in parts.items()} for _ in cuts.sizes)
    return iter(joint)
