"""``ext_language_modeling``: blocks of running text, and prompts with responses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from fairseq.tasks.language_modeling import LanguageModelingTask

from fairseq_ext.collators import LanguageModelCollator
from fairseq_ext.core.lengths import Lengths, longest
from fairseq_ext.datasets.combine.blocks import BlockDataset
from fairseq_ext.datasets.combine.transformed import Transform
from fairseq_ext.datasets.contract import Collator
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.split import Split
from fairseq_ext.recipe.build.maps import transforms_in
from fairseq_ext.recipe.build.schema import Corpus
from fairseq_ext.recipe.nodes import MixNode, Node, PythonNode, RecordsNode
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.stock_data import folder_dictionary
from fairseq_ext.tasks.text import prompts
from fairseq_ext.transforms import Join, Prepend


class _RowAsBlock(Transform):
    """Makes each row a block of its own, since a stream's rows cannot be joined."""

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
        # fairseq fills a block before it adds <s>, and leaves <s> out of the limit.
        self.extra_positions = int(task.args.add_bos_token)
        self.break_mode = str(task.args.sample_break_mode)

    @classmethod
    def fields_of(cls, node: Node) -> tuple[str, ...]:
        named = set(node.fields or ()) if isinstance(node, RecordsNode) else set()
        if named.isdisjoint(prompts.PROMPT_FIELDS):
            return cls.fields
        if named != set(prompts.PROMPT_FIELDS):
            raise ValueError(
                "`fields` must have both `prompt` and `response`, and nothing else, "
                f"but has {', '.join(sorted(named))}. Plain text is `source`, in a "
                "corpus of its own"
            )
        return prompts.PROMPT_FIELDS

    @property
    def _bos(self) -> int | None:
        """The token that begins each row, under ``--add-bos-token``."""
        return self.dictionary("source").bos() if self.task.args.add_bos_token else None

    @property
    def _longest_row(self) -> int:
        return int(
            self.task.args.max_target_positions or self.task.args.tokens_per_sample
        )

    def finish(self, corpus: Corpus, split: str) -> DatasetView:
        if self.fields_of(corpus.node) == prompts.PROMPT_FIELDS:
            return self._prompted(corpus)
        if not corpus.is_finished:
            rows = self._blocks(corpus.rows)
            return rows if self._bos is None else rows.map(_PrependBos(self._bos))
        # Finding a user's padding takes a pass over the rows, and only shares need it.
        if isinstance(corpus.node, PythonNode) and self._weighs_tokens(split):
            return prompts.PaddedTargets(corpus.rows, self.dictionary("source").pad())
        return corpus.rows

    def _blocks(self, lines: DatasetView) -> DatasetView:
        args, eos = self.task.args, self.dictionary("source").eos()
        if lines.traits.rows_vary:
            return lines.map(_RowAsBlock(eos))
        mode, size = str(args.sample_break_mode), args.tokens_per_sample
        limit = size if mode == "none" else self._longest_row
        max_tokens = run.setting(args, "dataset", "max_tokens")
        if max_tokens and mode != "none":
            limit = min(limit, max_tokens - self.extra_positions)
        return BlockDataset(lines, size=size, limit=limit, break_mode=mode, eos=eos)

    def _prompted(self, corpus: Corpus) -> DatasetView:
        if any(isinstance(map_, Join) for map_ in transforms_in(corpus.rows)):
            raise ValueError(
                "`join` would put several prompts before all their responses. Give "
                "it to the corpora of plain text alone"
            )
        dictionary = self.dictionary("source")
        join = prompts.JoinPrompt(
            pad=dictionary.pad(), eos=dictionary.eos(), bos=self._bos
        )
        rows = corpus.rows.map(join)
        rows.fetch(np.arange(min(len(rows), 1)), 1)  # A bad map fails before training.
        limit = self._longest_row + self.extra_positions
        return prompts.without_long_rows(rows, limit, corpus.node.name)

    def _weighs_tokens(self, split: str) -> bool:
        recipe = self.inputs.recipe
        root = recipe.splits.get(split) if recipe else None
        return root is not None and any(
            isinstance(node, MixNode) and node.weight_by == "tokens"
            for node in root.walk()
        )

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


class _PrependBos(Transform):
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

    def eval_lm_dataloader(self, dataset: Any, *args: Any, **options: Any) -> Any:
        # Only a recipe's split can have prompts.
        if isinstance(dataset, Split) and dataset.stock is None:
            collator = prompts.ScoringCollator(
                dataset.collater,
                pad=self.dictionary.pad(),
                bos=self.dictionary.bos() if self.args.add_bos_token else None,
                context_window=options.get("context_window", 0),
            )
            dataset = dataset.collate(collator)
        return super().eval_lm_dataloader(dataset, *args, **options)


register_recipe_task("ext_language_modeling", LanguageModeling)
