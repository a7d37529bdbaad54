"""``ext_masked_lm``"""

from __future__ import annotations

from fairseq.tasks.masked_lm import MaskedLMTask

from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.stock_lines import StockLinesSchema


class MaskedLM(RecipeTask, MaskedLMTask):
    schema_class = StockLinesSchema


register_recipe_task("ext_masked_lm", MaskedLM)
