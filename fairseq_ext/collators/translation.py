"""The batches of fairseq's translation task."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary, language_pair_dataset

from fairseq_ext.collators.base import JointCollator, collated
from fairseq_ext.collators.columns import has_field, ids_of
from fairseq_ext.core.ragged import Ragged, dtype_holding
from fairseq_ext.samples.joint import Cuts, Padded
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column, with_ids

#: Rows with any of these fields are left to fairseq's own function.
_RARE_FIELDS = ("alignment", "constraints", "prev_output_tokens")
_STOCK_OPTIONS = (
    "left_pad_source",
    "left_pad_target",
    "input_feeding",
    "pad_to_multiple",
)


class TranslationCollator(JointCollator):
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

    def joins(self, samples: Samples) -> bool:
        return super().joins(samples) and not _has_rare_fields(as_rows(samples))

    def __call__(
        self,
        samples: Samples,
        pad_to_length: Mapping[str, int] | None = None,
        *,
        cuts: Cuts | None = None,
    ) -> dict[str, Any]:
        rows = as_rows(samples)
        if not _has_rare_fields(rows):
            joint = partial(self.joint, pad_to_length=pad_to_length)
            return collated(joint if pad_to_length else self.joint, rows, cuts)
        options = {name: getattr(self, name) for name in _STOCK_OPTIONS}
        start = None if self.start_with_last else self.eos
        listed = list(with_ids(rows, ids_of(rows), add=True))
        return language_pair_dataset.collate(
            listed, self.pad, start, pad_to_length=pad_to_length, **options
        )

    def joint(
        self, rows: Rows, cuts: Cuts, pad_to_length: Mapping[str, int] | None = None
    ) -> dict[str, Any]:
        def padded(tokens: Ragged, field: str, left: bool) -> Padded:
            width, multiple = (pad_to_length or {}).get(field, 0), self.pad_to_multiple
            return Padded.of(
                tokens, cuts, self.pad, left=left, width=width, multiple=multiple
            )

        source = token_column(rows, "source")
        lengths = source.lengths_without(self.pad).astype(np.int64, copy=False)
        order = _longest_first(lengths, cuts)
        net_input = {
            "src_tokens": padded(source.take(order), "source", self.left_pad_source),
            "src_lengths": torch.from_numpy(lengths[order]),
        }
        target = None
        if has_field(rows, "target"):
            tokens = token_column(rows, "target").take(order)
            target = padded(tokens, "target", self.left_pad_target)
            lengths = tokens.lengths_without(self.pad)
            if self.input_feeding:
                net_input["prev_output_tokens"] = self._shifted(target, tokens.lengths)
        return {
            "id": torch.from_numpy(ids_of(rows)[order]),
            "nsentences": cuts.sizes,
            "ntokens": cuts.sums(lengths),
            "net_input": net_input,
            "target": [None] * len(cuts.sizes) if target is None else target,
        }

    def _shifted(self, target: Padded, lengths: np.ndarray) -> Padded:
        """Move each row one place to the right, and put the start token first."""
        dtype = dtype_holding(target.cells.dtype, self.eos)
        # Shift all the cells by one. A full row's last token lands in the next row's
        # first cell, which is overwritten below.
        cells = np.empty(len(target.cells) + 1, dtype)
        cells[0], cells[1:] = self.pad, target.cells
        bounds = target.row_bounds()
        starts = bounds[:-1]
        if self.left_pad_target:
            ends = bounds[1:][lengths > 0]
            firsts, vacated = ends - lengths[lengths > 0], starts
        else:
            ends = starts + lengths
            firsts, vacated = starts, ends
        first_tokens = cells[ends] if self.start_with_last else self.eos
        cells[vacated] = self.pad
        cells[firsts] = first_tokens
        return Padded(cells[:-1], target.shapes)


def _has_rare_fields(rows: Rows) -> bool:
    return not rows.columns.keys().isdisjoint(_RARE_FIELDS)


def _longest_first(lengths: np.ndarray, cuts: Cuts) -> np.ndarray:
    """Return the order of the rows, with each batch sorted as stock sorts it."""
    # Stock's sort is not stable, so only the same call gives the same order.
    ranks = [
        torch.from_numpy(lengths[start:stop]).sort(descending=True)[1].numpy() + start
        for start, stop in cuts.spans
    ]
    return np.concatenate(ranks)
