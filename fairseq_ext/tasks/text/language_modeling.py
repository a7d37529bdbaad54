"""``ext_language_modeling``: running text, prompts with responses, and chats."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from fairseq.tasks.language_modeling import LanguageModelingTask

from fairseq_ext.collators import LanguageModelCollator
from fairseq_ext.core.lengths import Lengths, longest
from fairseq_ext.corpus.foreign.adapter import as_view
from fairseq_ext.corpus.sources.blocks import BlockDataset
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.lm_documents import in_pieces
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import MixNode, Node, PythonNode, RecordsNode, split_kind
from fairseq_ext.recipe.nodes.table_keys import MESSAGES
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.stock_data import folder_dictionary
from fairseq_ext.tasks.text import prompts, stretches
from fairseq_ext.transforms import Prepend

_SKIP_FLAG = "skip_invalid_size_inputs_valid_test"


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
        if named == {MESSAGES}:
            return (MESSAGES,)
        if MESSAGES in named:
            raise ValueError(
                "`messages` holds a whole chat, so `fields` can have nothing else, but "
                f"has {', '.join(sorted(named))}"
            )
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

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        if self.fields_of(corpus.node) == prompts.PROMPT_FIELDS:
            return self._within_limit(self._prompted(corpus), corpus.node, split)
        if self.fields_of(corpus.node) == (MESSAGES,):
            return self._within_limit(self._chats(corpus), corpus.node, split)
        if not corpus.is_finished:
            rows = self._blocks(corpus.rows)
            return rows if self._bos is None else rows.map(_PrependBos(self._bos))
        # Finding a user's padding takes a pass over the rows, and only shares need it.
        if isinstance(corpus.node, PythonNode) and self._weighs_tokens(split):
            return prompts.PaddedTargets(corpus.rows, self.dictionary("source").pad())
        return corpus.rows

    def finish_by_row(
        self, corpus: RecipeCorpus, split: str
    ) -> tuple[DatasetView, np.ndarray]:
        """Pack no rows together. Long text is cut into pieces, as in training."""
        fields, eos = self.fields_of(corpus.node), self.dictionary("source").eos()
        if fields == prompts.PROMPT_FIELDS:
            return self._prompted(corpus), np.arange(len(corpus.rows))
        if fields == (MESSAGES,):
            return self._finished_chats(corpus), np.arange(len(corpus.rows))
        if corpus.is_finished:
            raise ValueError(
                "its rows are blocks, and no lines. Give it as `binarized`"
            )
        is_running = self.break_mode == "none"
        limit = self.task.args.tokens_per_sample if is_running else self._longest_row
        line_end = eos if self.break_mode == "eos" else None
        pieces, owners = in_pieces(corpus.rows, limit, line_end)
        rows = pieces.map(_RowAsBlock(eos))
        return rows if self._bos is None else rows.map(_PrependBos(self._bos)), owners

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

    def _prompted(self, corpus: RecipeCorpus) -> DatasetView:
        if corpus.rows.traits.has_joins:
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
        return rows

    def _finished_chats(self, corpus: RecipeCorpus) -> DatasetView:
        pad, eos = self.dictionary("source").pad(), self.dictionary("source").eos()
        return corpus.rows.map(prompts.FinishChat(pad=pad, eos=eos, bos=self._bos))

    def _chats(self, corpus: RecipeCorpus) -> DatasetView:
        rows, pad = self._finished_chats(corpus), self.dictionary("source").pad()
        if not corpus.maps:
            return rows
        # Only the tokens show how much of the responses a map has left.
        return prompts.without_unanswered(prompts.PaddedTargets(rows, pad))

    def _within_limit(self, rows: DatasetView, node: Node, split: str) -> DatasetView:
        """Drop long rows from training. A validation split must have none."""
        if self.trained is not None or self.settings.get("common_eval", "path"):
            return rows  # A command that scores has the model's limit, and checks it.
        data = partial(self.settings.get, "dataset")
        is_validation = split != data("train_subset", "train") and (
            split_kind(split) == "valid" or split in data("valid_subset", "").split(",")
        )
        is_scored = is_validation and not data("disable_validation")
        limit = self._longest_row + self.extra_positions
        may_drop = not is_scored or bool(data(_SKIP_FLAG))
        return prompts.without_long_rows(rows, limit, node.name, may_drop=may_drop)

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

    def eval_lm_dataloader(
        self,
        dataset: Any,
        max_tokens: int | None = 36000,
        batch_size: int | None = None,
        max_positions: int | None = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        # Only a recipe's split can have prompts, and only its lengths count <s>.
        is_from_recipe = getattr(dataset, "is_from_recipe", False)
        if not self.ext_schema.settings.get("dataset", _SKIP_FLAG):
            extra = self.ext_schema.extra_positions if is_from_recipe else 0
            limit = max_positions and max_positions + extra
            _check_all_fit(as_view(dataset), limit, max_tokens)
        pad = self.dictionary.pad()
        has_window = bool(options.get("context_window"))
        if is_from_recipe and has_window:
            collator = partial(stretches.collate_without_prompts, dataset.collater, pad)
            dataset = dataset.collate(collator)
        batches = super().eval_lm_dataloader(
            dataset, max_tokens, batch_size, max_positions, *args, **options
        )
        if has_window or not is_from_recipe:
            return batches
        bos = self.dictionary.bos() if self.args.add_bos_token else None
        return stretches.Stretches(batches, pad=pad, bos=bos)


def _check_all_fit(
    rows: DatasetView, max_positions: int | None, max_tokens: int | None
) -> None:
    """Raise if ``fairseq-eval-lm`` would leave rows out of its score."""
    for limit, fix in (
        (max_positions, "Give training's --tokens-per-sample, `truncate` any prompts"),
        (max_tokens, "Raise --max-tokens"),
    ):
        if limit and len(too_long := prompts.long_rows(rows, limit)):
            raise ValueError(
                f"{len(too_long):,} of {len(rows):,} rows are longer than the limit of "
                f"{limit:,} tokens, and would not be scored; the first is "
                f"{rows.locate(int(too_long[0]), 1)}. {fix}, or leave them out with "
                "--skip-invalid-size-inputs-valid-test"
            )


register_recipe_task("ext_language_modeling", LanguageModeling)
