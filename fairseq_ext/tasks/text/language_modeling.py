"""``ext_language_modeling``"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from fairseq.tasks.language_modeling import LanguageModelingTask

from fairseq_ext.collators import LanguageModelCollator
from fairseq_ext.core.lengths import Lengths, longest
from fairseq_ext.datasets.combine.blocks import BlockDataset
from fairseq_ext.datasets.combine.transformed import Transform
from fairseq_ext.datasets.view import Collator, DatasetView
from fairseq_ext.recipe.build.schema import Corpus
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.stock_data import folder_dictionary
from fairseq_ext.transforms import Prepend


class _OwnBlock(Transform):
    """Makes each row a block, for rows that are new in each epoch."""

    def __init__(self, eos: int) -> None:
        self._eos = eos

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        target = token_column(as_rows(samples), "source")
        return Rows({"source": target.shifted(self._eos), "target": target})

    def max_lengths(self, lengths: Lengths) -> Lengths:
        return {"target": longest(lengths)}


class LanguageModelSchema(TaskSchema):
    fields = ("source",)
    kinds = ("binarized", "text", "records", "synthetic", "task", "python")

    def __init__(self, task: Any, stock_class: Any = None) -> None:
        super().__init__(task, stock_class)
        # Stock's blocks are full before <s> goes in, and it does not count that token.
        self.extra_positions = int(task.args.add_bos_token)
        self.break_mode = str(task.args.sample_break_mode)

    def finish(self, corpus: Corpus, split: str) -> DatasetView:
        args, dictionary, rows = self.task.args, self.dictionary("source"), corpus.rows
        if corpus.is_finished:
            return rows
        if rows.traits.rows_vary:
            rows = rows.map(_OwnBlock(dictionary.eos()))
        else:
            mode, size = str(args.sample_break_mode), args.tokens_per_sample
            limit = size if mode == "none" else args.max_target_positions or size
            budget = run.setting(args, "dataset", "max_tokens")
            if budget and mode != "none":
                limit = min(limit, budget - self.extra_positions)
            rows = BlockDataset(
                rows, size=size, limit=limit, break_mode=mode, eos=dictionary.eos()
            )
        if args.add_bos_token:
            rows = rows.map(_Bos(dictionary.bos()))
        return rows

    def collator(self, split: str) -> Collator:
        args, rows = self.task.args, 0
        if args.pad_to_fixed_bsz:
            rows = args.batch_size_valid if "valid" in split else args.batch_size
        return LanguageModelCollator(
            self.dictionary("source"),
            pad_to_length=args.tokens_per_sample if args.pad_to_fixed_length else 0,
            pad_to_rows=rows or 0,
        )

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        args = self.task.args
        shortened = args.shorten_data_split_list
        return {
            "--output-dictionary-size": args.output_dictionary_size >= 0,
            "--self-target": args.self_target,
            "--past-target": args.past_target,
            "--shorten-method": str(args.shorten_method) != "none"
            and (not shortened or split in shortened.split(",")),
            "--use-plasma-view": run.setting(args, "common", "use_plasma_view"),
        }


class _Bos(Transform):
    def __init__(self, bos: int) -> None:
        self._sides = [Prepend(bos, field=field) for field in ("source", "target")]

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        for side in self._sides:
            samples = side.apply(samples, rows, key)
        return samples

    def max_lengths(self, lengths: Lengths) -> Lengths:
        return {field: column + 1 for field, column in lengths.items()}


class LanguageModeling(RecipeTask, LanguageModelingTask):
    ext_schema_class = LanguageModelSchema

    @classmethod
    def setup_dictionary(cls, args: Any, **kwargs: Any) -> Any:
        if not args.data or args.output_dictionary_size >= 0:
            return super().setup_dictionary(args, **kwargs)
        return (folder_dictionary(args),) * 2


register_recipe_task("ext_language_modeling", LanguageModeling)
