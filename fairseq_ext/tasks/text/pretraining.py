"""What masked LM and denoising share: lines, shortened and then joined into blocks."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from fairseq.data.encoders.utils import get_whole_word_mask

from fairseq_ext.core import draws
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.recipe.tags import mbart_tags
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.text_flags import choice
from fairseq_ext.tokenizers import Tokenizer, TokenizerSpec
from fairseq_ext.transforms import Words
from fairseq_ext.transforms.field import FieldTransform

#: These values of --bpe mark the pieces themselves with @@, which ``Words`` reads.
_MARKING_BPE = ("subword_nmt", "fastbpe")
#: A dictionary with this many numbers holds GPT-2's ids, which show no word's start.
_GPT2_IDS = 50_000


class _Shorten(FieldTransform):
    """fairseq's ``--shorten-method``: truncation or, with a seed, a random crop."""

    def __init__(self, length: int, seed: int | None) -> None:
        super().__init__("source")
        self._length, self.seed = length, seed

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        return np.minimum(lengths, self._length)

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        lengths, starts = self.longest(tokens.lengths), tokens.starts
        if self.seed is not None:
            excess = tokens.lengths - lengths
            starts = starts + draws.below(draws.row_noise(key, rows), excess)
        return Ragged(tokens.data, lengths, starts)


class PretrainingSchema(TaskSchema):
    """For tasks that make blocks of running text, and add noise of their own."""

    fields = ("source",)
    kinds = ("binarized", "text", "records", "synthetic", "task", "python")
    collates_stock_rows = False
    adds_noise = True

    def __init__(self, task: Any, stock_class: Any = None) -> None:
        super().__init__(task, stock_class)
        self._whole_words: dict[Tokenizer | None, Words] = {}

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        if corpus.is_finished:
            return corpus.rows
        if corpus.rows.varies_by_epoch:
            raise ValueError(
                "this task makes its own noise, from lines that stay the same. Remove "
                "the word maps, `sampling` or `epoch_size`"
            )
        for flag, advice in self.unhonoured_flags().items():
            raise ValueError(f"{flag} cannot be honoured for this corpus. {advice}")
        return self.samples(corpus, split, key_of(self.settings.seed, corpus.node.name))

    def samples(self, corpus: RecipeCorpus, split: str, seed: int) -> DatasetView:
        """Return the blocks of a corpus's lines, with the task's noise."""
        raise NotImplementedError

    def unhonoured_flags(self) -> Mapping[str, str]:
        """Return the given flags that ``samples`` cannot honour, each with advice."""
        return {}

    def shortened(self, lines: DatasetView, split: str, seed: int) -> DatasetView:
        """Return the lines after ``--shorten-method``."""
        if not self.shortens(split):
            return lines
        crops = str(self.cfg.shorten_method) == "random_crop"
        length = self.cfg.tokens_per_sample
        return lines.map(_Shorten(length, key_of(seed, "crop") if crops else None))

    def shortens(self, split: str) -> bool:
        listed = self.cfg.shorten_data_split_list
        is_listed = not listed or split in listed.split(",")
        return is_listed and str(self.cfg.shorten_method) != "none"

    def block_size(self, frame: int) -> int:
        """Return the tokens of text in a block, beside the ``frame`` of symbols."""
        size = int(self.cfg.tokens_per_sample)
        if size <= frame:
            raise ValueError(f"--tokens-per-sample must be over {frame}, not {size}")
        return size - frame

    def tokenizer_of(self, node: Node) -> Tokenizer | None:
        """Return what tokenised a corpus; for one of ids, the recipe's tokenizer."""
        return self.tokenizers.chosen(node, "source") or self._recipe_tokenizer

    @cached_property
    def _recipe_tokenizer(self) -> Tokenizer | None:
        recipe = self.inputs.recipe
        if recipe is None or recipe.tokenizer is None:
            return None
        return TokenizerSpec.of(recipe.tokenizer).build(resolve)

    def whole_words(self, node: Node) -> Words:
        """Return a corpus's words: by its tokenizer, --bpe, or the dictionary."""
        tokenizer = self.tokenizer_of(node)
        if tokenizer not in self._whole_words:
            dictionary, recipe = self.dictionary("source"), self.inputs.recipe
            tags = [*recipe.tags(), *mbart_tags(recipe, dictionary)] if recipe else []
            self._whole_words[tokenizer] = Words(
                dictionary,
                tags=[tag for tag in tags if tag in dictionary],
                starts=self._word_starts(tokenizer),
                tokenizer=tokenizer,
            )
        return self._whole_words[tokenizer]

    def _word_starts(self, tokenizer: Tokenizer | None) -> list[bool] | None:
        dictionary, (bpe, options) = self.dictionary("source"), choice(self.cfg, "bpe")
        if tokenizer and (starts := tokenizer.word_starts(dictionary.symbols)):
            return starts
        if bpe and bpe not in _MARKING_BPE:
            return list(get_whole_word_mask(options, dictionary).bool().tolist())
        if sum(map(str.isdigit, dictionary.symbols)) >= _GPT2_IDS:
            raise ValueError(
                "whole words are to be masked, but the dictionary holds GPT-2's ids, "
                "which do not show where words begin. Give the recipe its `tokenizer`, "
                "or give --bpe gpt2"
            )
        return None
