"""``ext_masked_lm``"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fairseq.tasks.masked_lm import MaskedLMTask

from fairseq_ext.collators.masked_lm import MaskedLMCollator
from fairseq_ext.corpus.foreign.layouts import layout_of
from fairseq_ext.corpus.sources.blocks import FramedBlocks, block_spans, line_lengths
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.stock_data import folder_dictionary
from fairseq_ext.tasks.text.pretraining import PretrainingSchema
from fairseq_ext.tasks.text_flags import choice
from fairseq_ext.transforms.masking import Masking, MaskTokens


class MaskedLMSchema(PretrainingSchema):
    def __init__(self, task: Any, stock_class: Any = None) -> None:
        super().__init__(task, stock_class)
        self.break_mode = str(task.cfg.sample_break_mode)
        if self.break_mode != "none" and str(task.cfg.shorten_method) == "none":
            # Stock prepends <s> to a block, and drops the block if it is then too long.
            self.longest_line = task.cfg.tokens_per_sample - 1

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        # Samples of the stock task get our collator, and so can share its batches.
        own, theirs = self.collator(split), corpus.rows.collator
        fields = layout_of(theirs).get("fields", ()) if theirs else ()
        if corpus.is_finished and set(fields) == own.fields:
            return corpus.rows.collate(own)
        return super().finish(corpus, split)

    def samples(self, corpus: RecipeCorpus, split: str, seed: int) -> DatasetView:
        cfg, dictionary = self.cfg, self.dictionary("source")
        flags = Masking(
            mask_prob=cfg.mask_prob,
            leave_unmasked_prob=cfg.leave_unmasked_prob,
            random_token_prob=cfg.random_token_prob,
            freq_weighted_replacement=cfg.freq_weighted_replacement,
            mask_multiple_length=cfg.mask_multiple_length,
            mask_stdev=cfg.mask_stdev,
            skip_masking=getattr(cfg, "skip_masking", False),
        )
        lines = self.shortened(corpus.rows, split, seed)
        lengths = line_lengths(lines)
        spans = block_spans(lengths, self.block_size(1), str(cfg.sample_break_mode))
        blocks = FramedBlocks(lines, lengths, spans, first=dictionary.bos())
        words = self.whole_words(corpus.node) if cfg.mask_whole_words else None
        return blocks.map(MaskTokens(flags, dictionary, words, seed))

    def unhonoured_flags(self) -> Mapping[str, str]:
        if getattr(self.cfg, "d2v2_multi", False):  # Only on fairseq's main branch.
            return {"--d2v2-multi": "Remove it, or read the corpus with a `task` node"}
        return {}

    def collator(self, split: str) -> MaskedLMCollator:
        return MaskedLMCollator(
            self.dictionary("source").pad(),
            include_target_tokens=self.cfg.include_target_tokens,
            include_index=getattr(self.cfg, "include_index", False),
        )

    def load_stock_split(self, split: str, **kwargs: Any) -> None:
        super().load_stock_split(split, **kwargs)  # A missing split is reported first.
        self._check_stock_has_words()

    def stock_task(self) -> Any:
        self._check_stock_has_words()
        task = super().stock_task()
        task.args = self.task.args
        return task

    def _check_stock_has_words(self) -> None:
        if self.cfg.mask_whole_words and choice(self.cfg, "bpe")[0] is None:
            raise ValueError(
                "--mask-whole-words needs --bpe for a `task` node or a split of the "
                "data folder, which fairseq's own loader reads. Give --bpe, or read "
                "the split with a `binarized` node"
            )


class MaskedLM(RecipeTask, MaskedLMTask):
    ext_schema_class = MaskedLMSchema

    @property
    def args(self) -> Any:
        """The BPE's config, which stock reads for --mask-whole-words but never sets."""
        return choice(self.cfg, "bpe")[1]

    @classmethod
    def ext_construct(cls, cfg: Any, **kwargs: Any) -> Any:
        return cls(cfg, folder_dictionary(cfg))


register_recipe_task("ext_masked_lm", MaskedLM)
