"""The rows of ``ext_translation``: their dictionaries, tags and collation."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from fairseq_ext.collators import TranslationCollator
from fairseq_ext.datasets.view import Collator, DatasetView
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.recipe.tags import M2M, MBART, spelt
from fairseq_ext.tasks import run
from fairseq_ext.tasks.text import tagging
from fairseq_ext.transforms import Append, Prepend, Truncate


class TranslationSchema(Schema):
    fields = ("source", "target")
    kinds = ("binarized", "text", "records", "synthetic", "task", "python")
    dictionary_files = ()

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.pair: Pair = (task.cfg.source_lang, task.cfg.target_lang)
        #: The ids of the language tags that targets have been given.
        self.target_tags: set[int] = set()

    def dictionary_name(self, field: str) -> str:
        language = self.pair[field == "target"]
        return os.path.join(self.task.ext_data_folder, f"dict.{language}.txt")

    def tag(self, field: str, language: str) -> int:
        symbol = spelt(language, self.task.language_tags, self.dictionary(field))
        tag = self.token(field, symbol)
        if field == "target":
            self.target_tags.add(tag)
        return tag

    def source_tags(self, pair: Pair) -> tuple[list[int], list[int]]:
        """Return the tags that go before a source, and those that go after it."""
        layout = self.task.language_tags
        tags = [self.tag("source", pair[side == "target"]) for side in layout]
        return ([], tags) if layout == MBART else (tags, [])

    def tagged(self, rows: DatasetView, pair: Pair) -> DatasetView:
        cfg, layout = self.task.cfg, self.task.language_tags
        before, after = self.source_tags(pair)
        if before:
            rows = rows.map(Prepend(before))
        if cfg.truncate_source:
            eos = self.dictionary("source").eos()
            rows = rows.map(Truncate(cfg.max_source_positions - len(after), eos=eos))
        if after:
            rows = rows.map(Append(after, eos=None))
        if layout in (M2M, MBART):
            put = Prepend if layout == M2M else partial(Append, eos=None)
            step = put(self.tag("target", pair[1]), field="target")
            fault = None
            if pair[1] != self.pair[1]:
                fault = (
                    f"it has no references to carry the tag of {pair[1]}, so it would "
                    f"be translated into {self.pair[1]}. Decode it with -t {pair[1]}"
                )
            rows = rows.map(tagging.TagTarget(step, fault))
        return rows

    @cached_property
    def _has_two_dictionaries(self) -> bool:
        return bool(self.dictionary("source") != self.dictionary("target"))

    def finish(self, corpus: Corpus, split: str) -> DatasetView:
        pair, (source, target) = corpus.pair or self.pair, self.pair
        is_crossed = source != target and (pair[0] == target or pair[1] == source)
        node = corpus.node
        by_name = node.kind in ("text", "records") or node.options.get("remap")
        if is_crossed and by_name and self._has_two_dictionaries:
            raise ValueError(
                f"`pair: {'-'.join(pair)}` would read a language with the other's "
                f"dictionary: the model's source has dict.{source}.txt and its target "
                f"dict.{target}.txt, and they differ. Use one joined dictionary, as "
                "`fairseq-ext vocab` writes, or keep each language on its own side"
            )
        return self.tagged(corpus.rows, pair)

    def collator(self, split: str) -> Collator:
        cfg = self.task.cfg
        return TranslationCollator(
            self.dictionary("source"),
            left_pad_source=cfg.left_pad_source,
            left_pad_target=cfg.left_pad_target,
            pad_to_multiple=run.setting(cfg, "task", "required_seq_len_multiple", 1),
            start_with_last=self.task.language_tags == MBART,
        )

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        cfg = self.task.cfg
        return {
            "--load-alignments": cfg.load_alignments,
            "--num-batch-buckets": cfg.num_batch_buckets,
            "--upsample-primary": cfg.upsample_primary not in (-1, 1),
        }
