"""The batches of fairseq's sentence prediction task."""

from __future__ import annotations

from typing import Any

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.collators.base import JointCollator
from fairseq_ext.collators.columns import has_field, ids_of, input_field, long_tensor
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.joint import Cuts, Padded
from fairseq_ext.samples.rows import Rows, token_column


class ClassificationCollator(JointCollator):
    """Collates ``source`` (or ``input0``) and ``label``.

    ``target`` has shape (rows, 1), or (rows, n) for n values a row: int64 for
    classes, and float32 for regression.
    """

    def __init__(
        self, dictionary: Dictionary, *, add_prev_output_tokens: bool = False
    ) -> None:
        self.pad = dictionary.pad()
        self.add_prev_output_tokens = add_prev_output_tokens

    @property
    def layout(self) -> dict[str, Any]:
        # The stock task shuffles its rows, and does not sort them by length.
        return {"collator": "classification", "stock_order": "shuffled", **vars(self)}

    def joint(self, rows: Rows, cuts: Cuts) -> dict[str, Any]:
        tokens = token_column(rows, input_field(rows, "source", "input0"))
        if has_field(rows, "input1"):
            tokens = tokens.join(token_column(rows, "input1"))
        net_input = {
            "src_tokens": Padded.of(tokens, cuts, self.pad),
            "src_lengths": long_tensor(tokens.lengths),
        }
        if self.add_prev_output_tokens:
            # Each row is rotated by one: its last token, the </s>, comes first.
            last = tokens.data.take(tokens.starts + tokens.lengths - 1)
            rolled = Ragged(np.roll(tokens.flat(), 1), tokens.lengths)
            rolled.data[rolled.starts] = last
            net_input["prev_output_tokens"] = Padded.of(rolled, cuts, self.pad)
        batch = {
            "id": long_tensor(ids_of(rows)),
            "net_input": net_input,
            "nsentences": cuts.sizes,
            "ntokens": cuts.sums(tokens.lengths),
        }
        if has_field(rows, "label"):
            batch["target"] = _targets(rows, cuts)
        return batch


def _targets(rows: Rows, cuts: Cuts) -> Padded:
    column = rows.columns["label"]
    labels = column.flat() if isinstance(column, Ragged) else np.asarray(column)
    if labels.dtype.kind not in "biuf":
        raise ValueError(
            f"a label must be a class number or a float, not {labels.flat[0]!r}. Map "
            "class names to numbers first"
        )
    dtype = np.float32 if labels.dtype.kind == "f" else np.int64
    widths = [labels.size // len(rows)] * len(cuts.sizes)
    if isinstance(column, Ragged):
        counts = column.lengths[cuts.starts]
        if (counts.repeat(cuts.sizes) != column.lengths).any():
            raise ValueError(
                "the rows of a batch need the same number of labels, but they have "
                f"{column.lengths.min()} to {column.lengths.max()}"
            )
        widths = counts.tolist()
    return Padded(labels.ravel(), list(zip(cuts.sizes, widths, strict=True)), dtype)
