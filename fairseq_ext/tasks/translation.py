"""``ext_translation``"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from fairseq import checkpoint_utils, utils
from fairseq.data import Dictionary, data_utils
from fairseq.tasks.translation import TranslationTask

from fairseq_ext.collators import TranslationCollator
from fairseq_ext.datasets.view import Collator, DatasetView
from fairseq_ext.epochs.split import Split
from fairseq_ext.readers.dictionary import load_dictionary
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
        return os.path.join(self.task.ext_data_folder, f"dict.{language}.txt")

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


def _trained_pair(cfg: Any) -> Pair | None:
    """Return the languages of the checkpoint that is about to be decoded, if one is."""
    paths = run.setting(cfg, "common_eval", "path")
    if not paths:
        return None
    saved = checkpoint_utils.load_checkpoint_to_cpu(utils.split_paths(paths)[0])["cfg"]
    source, target = (
        getattr(saved.task, f"{s}_lang", None) for s in TranslationSchema.fields
    )
    return (source, target) if source and target else None


class Translation(RecipeTask, TranslationTask):
    ext_schema_class = TranslationSchema

    @classmethod
    def ext_prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        if cfg.source_lang is None or cfg.target_lang is None:
            pair = infer_pair(utils.split_paths(cfg.data)[0], recipe)
            pair = pair or _trained_pair(cfg)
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
        if self._ext_trained is None:
            return self.ext_recipe.language_tags if self.ext_recipe else []
        return list(self._ext_trained["language_tags"])

    def ext_own_state(self) -> dict[str, Any]:
        model = self.ext_recipe.tokenizer if self.ext_recipe else None
        return {
            "language_tags": self.language_tags,
            "tokenizer": str(model) if isinstance(model, Path) else None,
        }

    def ext_load_own_state(self, state: dict[str, Any]) -> None:
        given = self.language_tags if self._ext_trained or self.ext_has_recipe else []
        if (given or self._ext_trained) and given != state["language_tags"]:
            raise ValueError(
                f"the checkpoint was trained with the language tags "
                f"{state['language_tags']}, but the recipe or another checkpoint has "
                f"{given}. Remove `language_tags`: decoding takes it from the "
                "checkpoint"
            )

    def ext_compare_own_state(self, state: dict[str, Any]) -> None:
        before = state.get("language_tags", [])
        if before != self.language_tags:
            logger.warning(
                "the checkpoint was trained with the language tags %s, but this run "
                "has %s, so the model must learn its input anew",
                *(before, self.language_tags),
            )

    def _raw_text(self, split: str) -> Node | None:
        """Return a split that the data folder has only as text, for decoding."""
        source, target = self.ext_schema.pair
        is_raw = str(run.setting(self.cfg, "dataset", "dataset_impl")) == "raw"
        if self._ext_trained is None or run.setting(
            self.cfg, "generation", "replace_unk"
        ):
            return None
        if not is_raw and self.ext_reads_binarized(split):
            return None
        for name in (f"{split}.{source}-{target}", f"{split}.{target}-{source}", split):
            prefix = Path(self.ext_data_folder, name)
            if os.path.isfile(f"{prefix}.{source}") and self.ext_codec is not None:
                options = {"text": [prefix], "tokenizer": self.ext_codec.input}
                return Node(split, "text", str(prefix), options)
        return None

    def ext_load_stock_split(self, split: str, **kwargs: Any) -> Any:
        """Take the fast path where it gives what the stock loader would."""
        if text := self._raw_text(split):
            return self.ext_build_split(split, text, decodes=True)
        folder, pair = Path(self.ext_data_folder), self.ext_schema.pair
        if (
            not self.ext_reads_binarized(split)
            or (kwargs.get("combine") and find_prefix(folder, f"{split}1", pair))
            or self.ext_flags_refused(split)
            or self.cfg.truncate_source  # Stock then plans with sizes one too large.
        ):
            return super().ext_load_stock_split(split, **kwargs)
        options = {"binarized": folder, "split": split}
        node = Node(split, "binarized", str(folder), options)
        return self.ext_build_split(split, node, decodes=False)

    def ext_build_split(self, split: str, node: Node, *, decodes: bool) -> Split:
        dataset = super().ext_build_split(split, node, decodes=decodes)
        is_bare = node.kind in ("binarized", "task") and set(node.options) <= {
            node.kind,
            "split",
            "pair",
        }
        dataset.is_as_stock = is_bare and not (
            self.language_tags or self.cfg.truncate_source
        )
        return dataset

    def ext_finish_stock_rows(self, rows: DatasetView, split: str) -> DatasetView:
        if not self.language_tags:
            return rows
        for flag in set(self.ext_flags_refused(split)) & {
            "--load-alignments",
            "--num-batch-buckets",
        }:
            raise ValueError(
                f"{flag} cannot be honoured with `language_tags`. Remove it"
            )
        return self.ext_schema.tagged(rows, self.ext_schema.pair)

    def _inference_with_bleu(self, *args: Any, **kwargs: Any) -> Any:
        """Score text, and not pieces, unless a flag says how to join them."""
        codec, words = self.ext_codec, self.tokenizer
        if codec is None or self.cfg.eval_bleu_remove_bpe is not None:
            return super()._inference_with_bleu(*args, **kwargs)
        detokenize = words.decode if words else str
        both = SimpleNamespace(decode=lambda line: detokenize(codec.decode(line)))
        with run.changed(self, tokenizer=both):
            return super()._inference_with_bleu(*args, **kwargs)

    def build_dataset_for_inference(
        self,
        src_tokens: list[torch.Tensor],
        src_lengths: list[int],
        constraints: Any = None,
    ) -> Any:
        tags = self.ext_schema.tags(self.ext_schema.pair)
        tokens = [torch.cat([row.new_tensor(tags), row]) for row in src_tokens]
        lengths = [len(row) for row in tokens]
        return super().build_dataset_for_inference(tokens, lengths, constraints)


register_recipe_task("ext_translation", Translation)
