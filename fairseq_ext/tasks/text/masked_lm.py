"""``ext_masked_lm``"""

from __future__ import annotations

from typing import Any

from fairseq.tasks.masked_lm import MaskedLMTask

from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.stock_data import folder_dictionary
from fairseq_ext.tasks.text.stock_lines import StockLinesSchema
from fairseq_ext.tasks.text_flags import choice


class MaskedLMSchema(StockLinesSchema):
    def __init__(self, task: Any, stock_class: Any = None) -> None:
        super().__init__(task, stock_class)
        self.break_mode = str(task.cfg.sample_break_mode)
        if self.break_mode != "none" and str(task.cfg.shorten_method) == "none":
            # Stock prepends <s> to a block, and drops the block if it is then too long.
            self.longest_line = task.cfg.tokens_per_sample - 1

    def stock_task(self) -> Any:
        task = super().stock_task()
        task.args = self.task.args
        return task


class MaskedLM(RecipeTask, MaskedLMTask):
    ext_schema_class = MaskedLMSchema

    @property
    def args(self) -> Any:
        """The BPE's config, which stock reads for --mask-whole-words but never sets."""
        return choice(self.cfg, "bpe")[1]

    @classmethod
    def ext_construct(cls, cfg: Any, **kwargs: Any) -> Any:
        if cfg.mask_whole_words and choice(cfg, "bpe")[0] is None:
            raise ValueError(
                "--mask-whole-words needs --bpe, to tell where words begin"
            )
        return cls(cfg, folder_dictionary(cfg))


register_recipe_task("ext_masked_lm", MaskedLM)
