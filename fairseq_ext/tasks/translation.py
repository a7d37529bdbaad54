"""``ext_translation``"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.data import Dictionary, data_utils
from fairseq.tasks.translation import TranslationTask

from fairseq_ext.collators import TranslationCollator
from fairseq_ext.datasets.view import Collator, DatasetView
from fairseq_ext.epochs.split import Split
from fairseq_ext.readers.dictionary import load_dictionary
from fairseq_ext.readers.tokenizers import WORD_START, Tokenizer, make_tokenizer
from fairseq_ext.recipe.nodes import Node, Pair, Recipe, language_tag
from fairseq_ext.recipe.preprocessed import find_prefix
from fairseq_ext.recipe.schema import Corpus, Schema
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.transforms import Prepend, Truncate

logger = logging.getLogger(__name__)


class TranslationSchema(Schema):
    fields = ("source", "target")
    kinds = ("binarized", "text", "records", "synthetic", "task", "python")
    dictionary_files = ()

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.pair: Pair = (task.cfg.source_lang, task.cfg.target_lang)

    def dictionary_name(self, field: str) -> str:
        language = self.pair[field == "target"]
        return os.path.join(self.task.data_folder, f"dict.{language}.txt")

    def tags(self, pair: Pair) -> list[int]:
        languages = [pair[side == "target"] for side in self.task.language_tags]
        return [self.token("source", language_tag(language)) for language in languages]

    def tagged(self, rows: DatasetView, pair: Pair) -> DatasetView:
        cfg, tags = self.task.cfg, self.tags(pair)
        if tags:
            rows = rows.map(Prepend(tags))
        if cfg.truncate_source:
            eos = self.dictionary("source").eos()
            rows = rows.map(Truncate(cfg.max_source_positions, eos=eos))
        return rows

    def finish(self, corpus: Corpus, split: str) -> DatasetView:
        return self.tagged(corpus.rows, corpus.pair or self.pair)

    def collator(self, split: str) -> Collator:
        cfg = self.task.cfg
        return TranslationCollator(
            self.dictionary("source"),
            left_pad_source=cfg.left_pad_source,
            left_pad_target=cfg.left_pad_target,
            pad_to_multiple=run.setting(cfg, "task", "required_seq_len_multiple", 1),
        )

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        cfg = self.task.cfg
        return {
            "--load-alignments": cfg.load_alignments,
            "--num-batch-buckets": cfg.num_batch_buckets,
            "--upsample-primary": cfg.upsample_primary not in (-1, 1),
        }


def infer_pair(folder: str | None, recipe: Recipe | None) -> Pair | None:
    """Return the languages that the data folder, or else the recipe, first shows."""
    nodes = list(recipe.walk()) if recipe else []
    folders = [
        n.options[n.kind]
        for n in nodes
        if n.kind in ("binarized", "task") and "pair" not in n.options
    ]
    for place in [folder, *folders]:
        if place and os.path.isdir(place):
            source, target = data_utils.infer_language_pair(str(place))
            if source and target:
                return source, target
    corpora = [node for node in nodes if not node.children]
    if corpora and all("pair" in node.options for node in corpora):
        return corpora[0].options["pair"]
    return None


class Translation(RecipeTask, TranslationTask):
    schema_class = TranslationSchema
    #: What the checkpoint being decoded says of its training, if one was loaded.
    _trained: dict[str, Any] | None = None

    @classmethod
    def prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        if cfg.source_lang is None or cfg.target_lang is None:
            pair = infer_pair(utils.split_paths(cfg.data)[0], recipe)
            if pair is None:
                raise ValueError(
                    f"neither the files in {cfg.data} nor the recipe tell the "
                    "languages. Give --source-lang and --target-lang"
                )
            for name, language in zip(
                ("source_lang", "target_lang"), pair, strict=True
            ):
                run.remember(cfg, "task", name, getattr(cfg, name) or language)

    @classmethod
    def load_dictionary(cls, filename: str) -> Dictionary:
        return load_dictionary(filename)

    @property
    def language_tags(self) -> list[str]:
        if self._trained is None:
            return self.recipe.language_tags if self.recipe else []
        return list(self._trained["language_tags"])

    def own_state(self) -> dict[str, Any]:
        model = self.recipe.tokenizer if self.recipe else None
        return {
            "language_tags": self.language_tags,
            "tokenizer": str(model) if isinstance(model, Path) else None,
        }

    def load_own_state(self, state: dict[str, Any]) -> None:
        given = self.language_tags if self._trained or self._has_recipe else []
        if (given or self._trained) and given != state["language_tags"]:
            raise ValueError(
                f"the checkpoint was trained with the language tags "
                f"{state['language_tags']}, but the recipe or another checkpoint has "
                f"{given}. Remove `language_tags`: decoding takes it from the "
                "checkpoint"
            )
        self._trained = state

    @property
    def _has_recipe(self) -> bool:
        return os.path.exists(getattr(self.cfg, "recipe", None) or "")

    def load_stock_split(self, split: str, **kwargs: Any) -> Any:
        """Take the fast path where it gives what the stock loader would."""
        folder, pair = Path(self.data_folder), self.schema.pair
        if (
            not self.reads_binarized(split)
            or (kwargs.get("combine") and find_prefix(folder, f"{split}1", pair))
            or self.flags_refused(split)
            or self.cfg.truncate_source  # Stock then plans with sizes one too large.
        ):
            return super().load_stock_split(split, **kwargs)
        options = {"binarized": folder, "split": split}
        node = Node(split, "binarized", str(folder), options)
        return self.build_split(split, node, decodes=False)

    def build_split(self, split: str, node: Node, *, decodes: bool) -> Split:
        dataset = super().build_split(split, node, decodes=decodes)
        is_bare = node.kind in ("binarized", "task") and set(node.options) <= {
            node.kind,
            "split",
            "pair",
        }
        dataset.is_as_stock = is_bare and not (
            self.language_tags or self.cfg.truncate_source
        )
        return dataset

    def finish_stock_rows(self, rows: DatasetView, split: str) -> DatasetView:
        if not self.language_tags:
            return rows
        for flag in set(self.flags_refused(split)) & {
            "--load-alignments",
            "--num-batch-buckets",
        }:
            raise ValueError(
                f"{flag} cannot be honoured with `language_tags`. Remove it"
            )
        return self.schema.tagged(rows, self.schema.pair)

    @cached_property
    def _input_tokenizer(self) -> Tokenizer | None:
        state = self.own_state() if self._has_recipe else self._trained or {}
        model = state.get("tokenizer")
        if model is not None and not os.path.exists(model):
            logger.warning(
                "%s is gone, so the input must be cut into pieces already", model
            )
            return None
        return None if model is None else make_tokenizer(model)

    def get_interactive_tokens_and_lengths(
        self, lines: list[str], encode_fn: Callable[[str], str]
    ) -> Any:
        def encode(line: str) -> str:
            line = encode_fn(line)
            if self._input_tokenizer is None or WORD_START in line:
                return line
            return " ".join(self._input_tokenizer.split([line])[0])

        return super().get_interactive_tokens_and_lengths(lines, encode)

    def build_dataset_for_inference(
        self,
        src_tokens: list[torch.Tensor],
        src_lengths: list[int],
        constraints: Any = None,
    ) -> Any:
        tags = self.schema.tags(self.schema.pair)
        tokens = [torch.cat([row.new_tensor(tags), row]) for row in src_tokens]
        lengths = [len(row) for row in tokens]
        return super().build_dataset_for_inference(tokens, lengths, constraints)


register_recipe_task("ext_translation", Translation)
