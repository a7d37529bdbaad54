"""The batches of fairseq's masked LM task."""

from __future__ import annotations

from typing import Any

from fairseq_ext.collators.base import JointCollator
from fairseq_ext.collators.columns import ids_of, long_tensor
from fairseq_ext.samples.joint import Cuts, Padded
from fairseq_ext.samples.rows import Rows, token_column


class MaskedLMCollator(JointCollator):
    """Collates that task's samples. The options are its flags of the same names."""

    def __init__(
        self, pad: int, *, include_target_tokens: bool, include_index: bool
    ) -> None:
        self.pad, self.include_index = pad, include_index
        self.include_target_tokens = include_target_tokens

    @property
    def layout(self) -> dict[str, Any]:
        return {"collator": "masked_lm", **vars(self)}

    @property
    def fields(self) -> set[str]:
        """The keys of its batches, as ``NestedDictionaryDataset`` names them."""
        inputs = ["src_tokens", "src_lengths"]
        inputs += ["target_tokens"] * self.include_target_tokens
        inputs += ["src_id"] * self.include_index
        nested = (f"net_input.{name}" for name in inputs)
        return {"id", "target", "nsentences", "ntokens", *nested}

    def joint(self, rows: Rows, cuts: Cuts) -> dict[str, Any]:
        source = token_column(rows, "net_input.src_tokens")
        target = Padded.of(token_column(rows, "target"), cuts, self.pad)
        net_input = {
            "src_tokens": Padded.of(source, cuts, self.pad),
            "src_lengths": long_tensor(source.lengths),
        }
        if self.include_target_tokens:
            net_input["target_tokens"] = target
        if self.include_index:
            net_input["src_id"] = long_tensor(ids_of(rows))
        return {
            "id": long_tensor(ids_of(rows)),
            "net_input": net_input,
            "target": target,
            "nsentences": cuts.sizes,
            "ntokens": cuts.sums(source.lengths),
        }
