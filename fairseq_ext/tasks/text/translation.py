"""``ext_translation``"""

from __future__ import annotations

import logging
import os
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from fairseq import checkpoint_utils, utils
from fairseq.data import Dictionary, data_utils
from fairseq.sequence_scorer import SequenceScorer
from fairseq.tasks.translation import TranslationTask

from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.split import Split
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.build.preprocessed import find_prefix
from fairseq_ext.recipe.nodes import Node, Pair, Recipe
from fairseq_ext.recipe.tags import M2M, MBART, mapped_onto_targets, spelt
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.text import tagging
from fairseq_ext.tasks.text.translation_schema import TranslationSchema

logger = logging.getLogger(__name__)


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
        pair = cfg.source_lang, cfg.target_lang
        for step, tag in mapped_onto_targets(recipe, pair) if recipe else ():
            if step.options.get("after_eos"):
                logger.warning(
                    "%s: the decoder will start at </s>, and not at %s as mBART's "
                    "does. For that layout, write `language_tags: mbart` in place of "
                    "these maps",
                    *(step.where, tag),
                )
                break

    @classmethod
    def load_dictionary(cls, filename: str) -> Dictionary:
        return load_dictionary(filename)

    @property
    def language_tags(self) -> list[str]:
        if self._ext_trained is None:
            return self.ext_recipe.language_tags if self.ext_recipe else []
        return list(self._ext_trained["language_tags"])

    @property
    def _mapped_tags(self) -> list[str]:
        """The language tags that the recipe's own maps put before targets."""
        saved = (self._ext_trained or {}).get("target_tags", [])
        return sorted({*saved, *self._recipe_tags})

    @cached_property
    def _recipe_tags(self) -> list[str]:
        if not self.ext_has_recipe or self.ext_recipe is None:
            return []
        found = mapped_onto_targets(self.ext_recipe, self.ext_schema.pair)
        return [tag for step, tag in found if step.name == "prepend"]

    def ext_own_state(self) -> dict[str, Any]:
        model = self.ext_recipe.tokenizer if self.ext_recipe else None
        return {
            "language_tags": self.language_tags,
            "tokenizer": str(model) if isinstance(model, Path) else None,
            **({"target_tags": self._mapped_tags} if self._mapped_tags else {}),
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
        rows = self.ext_schema.tagged(rows, self.ext_schema.pair)
        is_mbart = self.language_tags == MBART
        return rows.collate(self.ext_schema.collator(split)) if is_mbart else rows

    def _target_tags(self) -> set[int]:
        """Return the ids of the tags that a target has, or that the model may write."""
        schema, layout, symbols = self.ext_schema, self.language_tags, self.tgt_dict
        tags = {schema.token("target", tag) for tag in self._mapped_tags}
        if layout not in (M2M, MBART):
            return tags
        tags |= {schema.tag("target", schema.pair[1]), *schema.target_tags}
        if (source := spelt(schema.pair[0], layout, symbols)) in symbols:
            tags.add(symbols.index(source))
        return tagging.with_neighbours(tags, symbols.symbols)

    def build_bpe(self, args: Any) -> Any:
        bpe = super().build_bpe(args)
        is_joined = run.setting(self.cfg, "common_eval", "post_process")
        if self._target_tags() and not is_joined:
            # Otherwise fairseq-generate scores the ids, and the tags among them.
            run.remember(self.cfg, "common_eval", "post_process", "none")
        return bpe

    def inference_step(
        self,
        generator: Any,
        models: Any,
        sample: Any,
        prefix_tokens: Any = None,
        constraints: Any = None,
    ) -> Any:
        """Decode each row into the language of its reference, or else into -t."""
        decode = partial(super().inference_step, generator, models)
        known, symbols = self._target_tags(), self.tgt_dict
        if not known:
            return decode(sample, prefix_tokens, constraints)
        layout, pad = self.language_tags, symbols.pad()
        asked = symbols.index(spelt(self.cfg.target_lang, layout, symbols))
        if isinstance(generator, SequenceScorer):
            found = decode(sample, prefix_tokens, constraints)
        elif layout == MBART:
            tags = tagging.target_tags(sample, pad, 0, asked)
            inputs = sample, prefix_tokens, constraints
            found = tagging.decode_between(tags, generator, decode, inputs)
        else:
            tags = tagging.target_tags(sample, pad, 1, asked)
            tags = tags.where(torch.isin(tags, tags.new_tensor([*known])), pad)
            if tags.ne(pad).any():
                prefix_tokens = tagging.begun_with(tags, prefix_tokens, pad)
            found = decode(sample, prefix_tokens, constraints)
        for hypothesis in (h for row in found for h in row):
            hypothesis["tokens"] = tagging.hidden(
                hypothesis["tokens"], known, symbols.bos()
            )
        # fairseq-generate leaves these out of the references.
        stripped = getattr(generator, "symbols_to_strip_from_output", {symbols.eos()})
        generator.symbols_to_strip_from_output = stripped | known
        return found

    def _inference_with_bleu(self, generator: Any, sample: Any, model: Any) -> Any:
        """Score text: no tags, and no pieces unless a flag says how to join them."""
        if tags := self._target_tags():
            target = tagging.hidden(sample["target"], tags, self.tgt_dict.bos())
            sample = {**sample, "target": target}
        codec, words = self.ext_codec, self.tokenizer
        if codec is None or self.cfg.eval_bleu_remove_bpe is not None:
            return super()._inference_with_bleu(generator, sample, model)
        if self.cfg.eval_bleu_detok == "moses":
            codec = codec.without_moses()  # Words are joined once.
        detokenize = words.decode if words else str
        both = SimpleNamespace(decode=lambda line: detokenize(codec.decode(line)))
        with run.changed(self, tokenizer=both):
            return super()._inference_with_bleu(generator, sample, model)

    def build_dataset_for_inference(
        self,
        src_tokens: list[torch.Tensor],
        src_lengths: list[int],
        constraints: Any = None,
    ) -> Any:
        before, after = self.ext_schema.source_tags(self.ext_schema.pair)
        tokens = [
            torch.cat([row.new_tensor(before), row, row.new_tensor(after)])
            for row in src_tokens
        ]
        lengths = [len(row) for row in tokens]
        return super().build_dataset_for_inference(tokens, lengths, constraints)


register_recipe_task("ext_translation", Translation)
