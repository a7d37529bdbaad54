"""The collation that a dataset gets when it has none of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from fairseq_ext.core.lengths import BARE
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.joint import Cuts, Padded, can_join
from fairseq_ext.samples.labelling import Labelled
from fairseq_ext.samples.rows import Rows, Samples

#: From samples to a batch.
Collator = Callable[..., Any]

#: A map may put a text dataset's tokens into a dict. Under these keys, which are
#: fairseq's names for text, they keep their padding id; other keys are padded with 0.
#: "" is the path of a sample that is still a bare tensor.
_TEXT_FIELDS = ("", "source", "target", "input0", "input1")


def makes_joint_batches(collator: Collator | None, samples: Samples) -> bool:
    """Say whether a collator can take these samples with ``cuts``."""
    if collator is None or collator is pad_collate:
        return can_join(samples)
    joins = getattr(collator, "joins", None)
    return callable(joins) and hasattr(type(collator), "layout") and joins(samples)


def pad_collate(
    samples: Samples,
    *,
    pad_value: float | None = None,
    left_pad: bool = False,
    padding: Mapping[str, int] | None = None,
    cuts: Cuts | None = None,
) -> Any:
    """Collate as torch does, padding tensors, arrays and lists of unequal size.

    Without a ``pad_value``, a field is padded with its id in ``padding``, or else 0.
    With ``cuts``, the samples are arrays alone, and the result is a joint batch.
    """
    ids = dict(padding or {})
    if BARE in ids:
        ids = dict.fromkeys(_TEXT_FIELDS, ids[BARE]) | ids

    def merge(values: Any, *path: object) -> Any:
        """Collate the samples' values at ``path``, the keys that lead to them."""
        fill = ids.get(".".join(map(str, path)), 0) if pad_value is None else pad_value
        if isinstance(values, Ragged):
            padded = Padded.of(values, cuts or Cuts([len(values)]), fill, left=left_pad)
            return padded if cuts else next(padded.tensors())
        if isinstance(values, np.ndarray):
            return torch.from_numpy(values.copy())
        first = values[0]
        if all(value is None for value in values):
            return None
        if isinstance(first, Mapping):
            _check_keys(values)
            keeps_type = isinstance(first, dict) and not isinstance(first, Labelled)
            merged: Any = copy.copy(first) if keeps_type else {}
            merged.update(
                {key: merge([v[key] for v in values], *path, key) for key in first}
            )
            return merged
        if isinstance(first, list | tuple):
            if len({len(value) for value in values}) == 1 and first:
                columns = [
                    merge(c, *path, n) for n, c in enumerate(zip(*values, strict=True))
                ]
                return type(first)(*columns) if hasattr(first, "_fields") else columns
            if not all(isinstance(x, int | float) for v in values for x in v):
                return list(values)
            values = [torch.tensor(value) for value in values]
        elif isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
            values = [torch.from_numpy(value.copy()) for value in values]
        elif not isinstance(first, torch.Tensor):
            return default_collate(list(values))
        return _stack(values, fill, left_pad)

    if not isinstance(samples, Rows):
        return merge(list(samples))
    batch = {name: merge(column, name) for name, column in samples.columns.items()}
    return batch[BARE] if samples.bare else batch


def _check_keys(samples: list[Mapping[Any, Any]]) -> None:
    for sample in samples:
        if sample.keys() != samples[0].keys():
            raise ValueError(
                f"cannot collate a sample with fields {list(samples[0])} and one with "
                f"{list(sample)}. Map them to the same fields, or give a collate_fn"
            )


def _stack(tensors: list[torch.Tensor], value: float, left: bool) -> torch.Tensor:
    """Stack tensors, padding each dimension. ``left`` applies to the first alone."""
    shapes = {tensor.shape for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(list(tensors))
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(
            "cannot pad tensors with different numbers of dimensions: "
            f"{sorted(map(tuple, shapes))}"
        )
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    # Promote the dtypes as torch.cat does. An empty list made a float tensor: skip it.
    dtype = torch.cat([t.flatten()[:0] for t in tensors if t.numel()] or tensors).dtype
    batch = torch.full([len(tensors), *shape], value, dtype=dtype)
    for row, tensor in zip(batch, tensors, strict=True):
        place = [slice(size) for size in tensor.shape]
        if left:
            place[0] = slice(shape[0] - len(tensor), None)
        row[tuple(place)] = tensor
    return batch
