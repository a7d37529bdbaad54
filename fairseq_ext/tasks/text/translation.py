"""``ext_translation``"""

from __future__ import annotations

import logging
import os
from functools import partial
from typing import Any

import torch
from fairseq import checkpoint_utils, utils
from fairseq.data import Dictionary, data_utils
from fairseq.sequence_scorer import SequenceScorer
from fairseq.tasks.translation import TranslationTask

from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.metrics.bleu import UNKNOWN_WORDS, pooled_bleu
from fairseq_ext.recipe.nodes import FolderNode, Pair, Recipe
from fairseq_ext.recipe.nodes.maps import AppendStep
from fairseq_ext.recipe.tags import MBART, mapped_onto_targets, spelt
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.row_decoder import for_pair, string_with_tags_apart
from fairseq_ext.tasks.text import tagging
from fairseq_ext.tasks.text.translation_schema import TranslationSchema
from fairseq_ext.tasks.text.translation_splits import TranslationSplits

logger = logging.getLogger(__name__)


def infer_pair(folder: str | None, recipe: Recipe | None) -> Pair | None:
    """Return the languages that the data folder, or else the recipe, names first."""
    corpora = recipe.corpora() if recipe else []
    folders = [n.folder for n in corpora if isinstance(n, FolderNode) and not n.pair]
    for place in [folder, *folders]:
        if place and os.path.isdir(place):
            source, target = data_utils.infer_language_pair(str(place))
            if source and target:
                return source, target
    if corpora and all(node.pair for node in corpora):
        return corpora[0].pair
    return None


def required_pair(recipe: Recipe, source: str | None, target: str | None) -> Pair:
    """Return the languages of a command's -s and -t, or else the recipe's."""
    inferred = infer_pair(None, recipe) or (None, None)
    source, target = source or inferred[0], target or inferred[1]
    if source is None or target is None:
        raise ValueError(
            "give --source-lang and --target-lang, or for a task that does not "
            "translate, --task"
        )
    return source, target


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


def _warn_of_tags_after_eos(recipe: Recipe, pair: Pair) -> None:
    for step, tag in mapped_onto_targets(recipe, pair):
        if isinstance(step, AppendStep) and step.after_eos:
            logger.warning(
                "%s: the decoder will start at </s>, and not at %s as mBART's does. "
                "For that layout, write `language_tags: mbart` in place of these maps",
                *(step.where, tag),
            )
            return


def _source_tags(task: Translation) -> set[str]:
    """Return the language tags, and those of maps, that a source may have."""
    recipe, codec = task.ext_schema.settings.recipe_if_present, task.ext_card.codec
    return {
        *filter(tagging.language_named, task.src_dict.symbols),
        *(recipe.tags() if recipe else ()),
        *(codec.trained.tags if codec else ()),
    }


class Translation(RecipeTask, TranslationTask):
    ext_schema_class = TranslationSchema
    ext_splits_class = TranslationSplits
    ext_schema: TranslationSchema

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
        if recipe is not None:
            pair = cfg.source_lang, cfg.target_lang
            _warn_of_tags_after_eos(recipe, pair)

    @classmethod
    def load_dictionary(cls, filename: str) -> Dictionary:
        return load_dictionary(filename)

    def build_bpe(self, args: Any) -> Any:
        bpe = super().build_bpe(args)
        is_joined = run.setting(self.cfg, "common_eval", "post_process")
        if self.ext_schema.target_tag_ids() and not is_joined:
            # With any value here, fairseq-generate scores text, which has no tags.
            run.remember(self.cfg, "common_eval", "post_process", "none")
        if is_joined:
            words, tags = self.src_dict, _source_tags(self)
            words.string = partial(string_with_tags_apart, words, tags)
        return self._ext_by_row(bpe)

    def build_tokenizer(self, args: Any) -> Any:
        words = for_pair(super().build_tokenizer(args), self.ext_schema.pair)
        return self._ext_by_row(words)

    def _ext_by_row(self, decoder: Any) -> Any:
        generation = self.ext_metrics.generation
        return generation.by_row(decoder, _source_tags(self)) if generation else decoder

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> Any:
        dataset = super().load_dataset(split, *args, **kwargs)
        validated = run.setting(self.cfg, "dataset", "valid_subset", "valid").split(",")
        if self.cfg.eval_bleu and split in validated and dataset is not None:
            # A tokenizer that cannot be had must stop the run before it trains.
            _ = self.ext_metrics.languages(dataset).bleu_tokenizers
        return dataset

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
        tag_ids, dictionary = self.ext_schema.target_tag_ids(), self.tgt_dict
        if not tag_ids:
            return decode(sample, prefix_tokens, constraints)
        layout, pad = self.ext_schema.language_tags, dictionary.pad()
        default_tag = dictionary.index(spelt(self.cfg.target_lang, layout, dictionary))
        if self.ext_schema.prepends_bos:
            default_tag = dictionary.bos()
        if isinstance(generator, SequenceScorer):
            found = decode(sample, prefix_tokens, constraints)
        elif layout == MBART:
            tags = tagging.target_tags(sample, pad, 0, default_tag)
            inputs = sample, prefix_tokens, constraints
            found = tagging.decode_between(tags, generator, decode, inputs)
        else:
            tags = tagging.target_tags(sample, pad, 1, default_tag)
            tags = tags.where(torch.isin(tags, tags.new_tensor([*tag_ids])), pad)
            if tags.ne(pad).any():
                prefix_tokens = tagging.begun_with(tags, prefix_tokens, pad)
            found = decode(sample, prefix_tokens, constraints)
        for hypothesis in (h for row in found for h in row):
            hypothesis["tokens"] = tagging.hidden(
                hypothesis["tokens"], tag_ids, dictionary.bos()
            )
        # fairseq-generate leaves these out of the references.
        stripped = getattr(
            generator, "symbols_to_strip_from_output", {dictionary.eos()}
        )
        generator.symbols_to_strip_from_output = stripped | tag_ids
        return found

    def _inference_with_bleu(self, generator: Any, sample: Any, model: Any) -> Any:
        """Score each row as text in its own language, without tags."""
        if tags := self.ext_schema.target_tag_ids():
            target = tagging.hidden(sample["target"], tags, self.tgt_dict.bos())
            sample = {**sample, "target": target}
        languages = self.ext_metrics.languages()
        owners = languages.owners(sample)
        beams = self.inference_step(generator, [model], sample, prefix_tokens=None)
        hypotheses, references = [], []
        for owner, beam, target in zip(owners, beams, sample["target"], strict=True):
            text = partial(self._ext_bleu_text, languages.pairs[owner])
            hypotheses.append(text(beam[0]["tokens"], UNKNOWN_WORDS[0]))
            unpadded = utils.strip_pad(target, self.tgt_dict.pad())
            references.append(text(unpadded, UNKNOWN_WORDS[1]))
        if self.cfg.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", hypotheses[0])
            logger.info("example reference: %s", references[0])
        tokenizers = [str(languages.bleu_tokenizers[owner]) for owner in owners]
        return pooled_bleu(hypotheses, references, tokenizers)

    def _ext_bleu_text(self, pair: Pair | None, tokens: torch.Tensor, unk: str) -> str:
        """Join tokens as the model's tokenizer does, unless a flag says how."""
        cfg, codec, words = self.cfg, self.ext_card.codec, self.tokenizer
        text: str = self.tgt_dict.string(
            tokens.int().cpu(), cfg.eval_bleu_remove_bpe, unk_string=unk
        )
        if codec and cfg.eval_bleu_remove_bpe is None:
            if cfg.eval_bleu_detok == "moses":
                codec = codec.without_moses()  # Or Moses would detokenise twice.
            text = codec.for_pair(pair).decode(text)
        if "target_lang" not in cfg.eval_bleu_detok_args:
            words = for_pair(words, pair)
        return words.decode(text) if words else text

    def build_dataset_for_inference(
        self,
        src_tokens: list[torch.Tensor],
        src_lengths: list[int],
        constraints: Any = None,
    ) -> Any:
        before, after = self.ext_schema.source_tags(self.ext_schema.pair)
        if self.ext_schema.prepends_bos:
            # BARTHubInterface gives rows that have <s> already, and may be padded.
            bos, pad = self.src_dict.bos(), self.src_dict.pad()
            unpadded = [row[row != pad] for row in src_tokens]
            src_tokens = [row[1:] if bos in row[:1] else row for row in unpadded]
        src_tokens = list(map(self.ext_card.decoding.with_map_tags, src_tokens))
        tokens = [
            torch.cat([row.new_tensor(before), row, row.new_tensor(after)])
            for row in src_tokens
        ]
        lengths = [len(row) for row in tokens]
        return super().build_dataset_for_inference(tokens, lengths, constraints)


register_recipe_task("ext_translation", Translation)
