"""The batches of fairseq's language modeling task."""

from __future__ import annotations

from typing import Any

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.collators.columns import has_field, ids_of, input_field, long_tensor
from fairseq_ext.core.lengths import BARE
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.rows import Samples, as_rows, token_column


class LanguageModelCollator:
    """Collates ``source`` and ``target``, or bare rows of tokens to be predicted.

    A row with no ``target`` is itself the target. Its input is end-of-sentence, then
    all but its last token. ``ntokens`` counts the targets that are not padding, as the
    loss does.

    Args:
        pad_to_length: The least width of a batch.
        pad_to_rows: The least number of rows in a batch.
    """

    def __init__(
        self, dictionary: Dictionary, *, pad_to_length: int = 0, pad_to_rows: int = 0
    ) -> None:
        self.pad, self.eos = dictionary.pad(), dictionary.eos()
        self.pad_to_length, self.pad_to_rows = pad_to_length, pad_to_rows

    @property
    def layout(self) -> dict[str, Any]:
        return {
            "collator": "language_model",
            "stock_order": "first_field",
            **vars(self),
        }

    def _padded(self, tokens: Ragged) -> np.ndarray:
        matrix = tokens.pad(self.pad, width=self.pad_to_length)
        if len(matrix) < self.pad_to_rows:
            gap = ((0, self.pad_to_rows - len(matrix)), (0, 0))
            matrix = np.pad(matrix, gap, constant_values=self.pad)
        return matrix

    def __call__(self, samples: Samples) -> dict[str, Any]:
        if not len(samples):
            return {}
        rows = as_rows(samples)
        source = token_column(rows, input_field(rows, "source", BARE))
        if has_field(rows, "target"):
            target = token_column(rows, "target")
        else:
            source, target = source.shifted(self.eos), source
        targets = self._padded(target)
        return {
            "id": long_tensor(ids_of(rows)),
            "nsentences": len(rows),
            "ntokens": int(np.count_nonzero(targets != self.pad)),
            "net_input": {
                "src_tokens": long_tensor(self._padded(source)),
                "src_lengths": long_tensor(source.lengths),
            },
            "target": long_tensor(targets),
        }
