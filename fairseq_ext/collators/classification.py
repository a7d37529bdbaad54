"""The batches of fairseq's sentence prediction task."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary

from fairseq_ext.collators.columns import has_field, ids_of, input_field, long_tensor
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column


class ClassificationCollator:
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

    def __call__(self, samples: Samples) -> dict[str, Any]:
        if not len(samples):
            return {}
        rows = as_rows(samples)
        tokens = token_column(rows, input_field(rows, "source", "input0"))
        if has_field(rows, "input1"):
            tokens = tokens.join(token_column(rows, "input1"))
        net_input = {
            "src_tokens": long_tensor(tokens.pad(self.pad)),
            "src_lengths": long_tensor(tokens.lengths),
        }
        if self.add_prev_output_tokens:
            # Each row is rotated by one: its last token, the </s>, comes first.
            last = tokens.data.take(tokens.starts + tokens.lengths - 1)
            rolled = Ragged(np.roll(tokens.flat(), 1), tokens.lengths)
            rolled.data[rolled.starts] = last
            net_input["prev_output_tokens"] = long_tensor(rolled.pad(self.pad))
        batch = {
            "id": long_tensor(ids_of(rows)),
            "net_input": net_input,
            "nsentences": len(rows),
            "ntokens": int(tokens.lengths.sum()),
        }
        if has_field(rows, "label"):
            batch["target"] = _targets(rows)
        return batch


def _targets(rows: Rows) -> torch.Tensor:
    column = rows.columns["label"]
    labels = column.flat() if isinstance(column, Ragged) else np.asarray(column)
    if labels.dtype.kind not in "biuf":
        raise ValueError(
            f"a label must be a class number or a float, not {labels.flat[0]!r}. Map "
            "class names to numbers first"
        )
    dtype = np.float32 if labels.dtype.kind == "f" else np.int64
    return torch.from_numpy(labels.astype(dtype).reshape(len(rows), -1))
