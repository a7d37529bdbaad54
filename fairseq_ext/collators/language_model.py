"""The batches of fairseq's language modeling task."""

from __future__ import annotations

from typing import Any

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.collators.base import JointCollator
from fairseq_ext.collators.columns import has_field, ids_of, input_field, long_tensor
from fairseq_ext.core.lengths import BARE
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.joint import Cuts, Padded
from fairseq_ext.samples.rows import Rows, token_column


class LanguageModelCollator(JointCollator):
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

    def _padded(self, tokens: Ragged, cuts: Cuts) -> Padded:
        if min(cuts.sizes) < self.pad_to_rows:
            sizes = np.maximum(cuts.sizes, self.pad_to_rows)
            ends = (cuts.starts + cuts.sizes).repeat(sizes - cuts.sizes)
            lengths = np.insert(tokens.lengths, ends, 0)
            tokens = Ragged(tokens.data, lengths, np.insert(tokens.starts, ends, 0))
            cuts = Cuts(sizes.tolist())
        return Padded.of(tokens, cuts, self.pad, width=self.pad_to_length)

    def joint(self, rows: Rows, cuts: Cuts) -> dict[str, Any]:
        source = token_column(rows, input_field(rows, "source", BARE))
        if has_field(rows, "target"):
            target = token_column(rows, "target")
        else:
            source, target = source.shifted(self.eos), source
        return {
            "id": long_tensor(ids_of(rows)),
            "nsentences": cuts.sizes,
            "ntokens": cuts.sums(target.lengths_without(self.pad)),
            "net_input": {
                "src_tokens": self._padded(source, cuts),
                "src_lengths": long_tensor(source.lengths),
            },
            "target": self._padded(target, cuts),
        }
