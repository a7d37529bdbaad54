"""The batches of fairseq's translation task."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary, language_pair_dataset

from fairseq_ext.collators.columns import has_field, ids_of, long_tensor
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.rows import Samples, as_rows, token_column, with_ids

#: Rows with any of these fields are left to fairseq's own function.
_RARE_FIELDS = ("alignment", "constraints", "prev_output_tokens")
_STOCK_OPTIONS = (
    "left_pad_source",
    "left_pad_target",
    "input_feeding",
    "pad_to_multiple",
)


class TranslationCollator:
    """Collates ``source`` and ``target`` into the same tensors as stock fairseq.

    The options are those of ``LanguagePairDataset``, and ``start_with_last``. With
    that, the decoder's input begins with each target's last token, as mBART's does.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        *,
        left_pad_source: bool = True,
        left_pad_target: bool = False,
        input_feeding: bool = True,
        pad_to_multiple: int = 1,
        start_with_last: bool = False,
    ) -> None:
        self.start_with_last = start_with_last
        self.pad, self.eos = dictionary.pad(), dictionary.eos()
        self.left_pad_source, self.left_pad_target = left_pad_source, left_pad_target
        self.input_feeding, self.pad_to_multiple = input_feeding, pad_to_multiple

    @property
    def layout(self) -> dict[str, Any]:
        return {"collator": "translation", **vars(self)}

    def _padded(
        self, tokens: Ragged, left: bool, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix, and lengths that leave out any padding within rows."""
        lengths = tokens.lengths
        if self.pad_to_multiple > 1:
            width = max(width, int(lengths.max()))
            width += -width % self.pad_to_multiple
        matrix = tokens.pad(self.pad, left=left, width=width)
        real = matrix != self.pad
        if np.count_nonzero(real) != lengths.sum():
            lengths = real.sum(axis=1)
        return matrix, lengths

    def __call__(
        self, samples: Samples, pad_to_length: Mapping[str, int] | None = None
    ) -> dict[str, Any]:
        if not len(samples):
            return {}
        rows = as_rows(samples)
        if any(field in rows.columns for field in _RARE_FIELDS):
            options = {name: getattr(self, name) for name in _STOCK_OPTIONS}
            start = None if self.start_with_last else self.eos
            listed = list(with_ids(rows, ids_of(rows), add=True))
            return language_pair_dataset.collate(
                listed, self.pad, start, pad_to_length=pad_to_length, **options
            )
        widths = pad_to_length or {}
        source, lengths = self._padded(
            token_column(rows, "source"), self.left_pad_source, widths.get("source", 0)
        )
        # Stock's sort is not stable, so only the same call gives the same order.
        src_lengths, ranks = torch.from_numpy(lengths).sort(descending=True)
        order = ranks.numpy()
        net_input = {
            "src_tokens": long_tensor(source.take(order, axis=0)),
            "src_lengths": src_lengths,
        }
        target = None
        if has_field(rows, "target"):
            tokens = token_column(rows, "target").take(order)
            matrix, lengths = self._padded(
                tokens, self.left_pad_target, widths.get("target", 0)
            )
            target = long_tensor(matrix)
            if self.input_feeding:
                net_input["prev_output_tokens"] = self._shifted(matrix, tokens.lengths)
        return {
            "id": torch.from_numpy(ids_of(rows).take(order)),
            "nsentences": len(order),
            "ntokens": int(lengths.sum()),
            "net_input": net_input,
            "target": target,
        }

    def _shifted(self, target: np.ndarray, lengths: np.ndarray) -> torch.Tensor:
        """Move each row one place to the right, and put the start token first."""
        rows, width = target.shape
        # Shift the flattened matrix by one cell. A full row's last token lands in the
        # next row's first cell, which is overwritten below.
        flat = np.empty(target.size + 1, np.int64)
        flat[1:] = target.reshape(-1)
        starts = np.arange(rows) * width
        first = np.full(rows, self.eos)
        if self.start_with_last:
            first = flat[starts + (width if self.left_pad_target else lengths)]
        if self.left_pad_target:
            flat[starts] = self.pad
            flat[(starts + width - lengths)[lengths > 0]] = first[lengths > 0]
        else:
            flat[starts + lengths] = self.pad
            flat[starts] = first
        return torch.from_numpy(flat[:-1].reshape(rows, width))
