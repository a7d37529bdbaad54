"""``ext_denoising``"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from fairseq.tasks.denoising import DenoisingTask

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.collators.denoising import DenoisingCollator
from fairseq_ext.core.lengths import Lengths, evenly
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.sources.blocks import FramedBlocks, block_spans, line_lengths
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.recipe.tags import MBART, spelt
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Samples, as_rows, token_column
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.stock_data import folder_dictionary
from fairseq_ext.tasks.text.pretraining import PretrainingSchema
from fairseq_ext.tasks.text_flags import choice
from fairseq_ext.transforms.denoising import Corrupt, Corruption
from fairseq_ext.transforms.field import FieldTransform

_SAMPLED_LINES = 1024
_GPT2_FULL_STOP = "13"


class _TrueLengths(SameRows):
    """A stock denoising dataset with the lengths that its samples really have.

    Stock's sizes count each line's ``</s>``, though it is stripped, and leave out the
    tokens that the noise inserts.
    """

    def __init__(self, inner: Any, flags: Corruption) -> None:
        super().__init__(inner)
        blocks = inner.dataset.dataset.dataset.dataset  # The TokenBlockDataset.
        first, skipped, last = blocks.block_to_dataset_index.astype(np.int64).T
        lines = blocks.dataset
        limit = getattr(lines, "truncation_length", math.inf)
        whole = lines.dataset if limit < math.inf else lines
        offsets = offsets_of(np.minimum(whole.sizes - 1, limit).astype(np.int64))
        held = np.maximum(offsets[last + 1] - offsets[first] - skipped, 0)
        self._targets = StoredArray(np.minimum(blocks.sizes, held).astype(np.int32) + 2)
        self._flags = flags

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        return self.max_lengths(indices)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        targets = self._targets.array.take(indices)
        return {"source": self._flags.longest(targets), "target": targets}

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        samples = self.inner.fetch_uses(indices, uses)
        for sample, room in zip(
            samples, self.max_lengths(indices)["source"], strict=True
        ):
            source = sample["source"]
            if len(source) > room:  # Rare. It looks like one more deletion.
                sample["source"] = torch.cat([source[: room - 1], source[-1:]])
        return samples


class _StripEos(FieldTransform):
    """Removes the ``</s>`` that ends a line.

    Lines are read to find their lengths only if some of a sample have no ``</s>``.
    """

    def __init__(self, lines: DatasetView, eos: int) -> None:
        super().__init__("source")
        self._eos = eos
        if len(lines):
            sample = as_rows(lines.fetch(evenly(len(lines), _SAMPLED_LINES), 1))
            self.is_measured = not token_column(sample, "source").ends_with(eos).all()

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        return lengths - 1

    def rewrite(self, tokens: Ragged, rows: np.ndarray, key: int) -> Ragged:
        has_eos = tokens.ends_with(self._eos)
        if not (self.is_measured or has_eos.all()):
            raise ValueError(
                f"row {rows[has_eos.argmin()]} does not end with </s>, though the "
                "corpus's other rows do. End every row with it"
            )
        return Ragged(tokens.data, tokens.lengths - has_eos, tokens.starts)


class DenoisingSchema(PretrainingSchema):
    def change_inputs(self, **values: Any) -> None:
        super().change_inputs(**values)
        if "recipe" in values and self._has_tags:
            # mBART's blocks keep each line's </s>, and so can tell documents apart.
            self.break_mode = str(self.cfg.sample_break_mode)

    @property
    def _has_tags(self) -> bool:
        recipe = self.settings.recipe
        return recipe is not None and recipe.language_tags == MBART

    def takes_tags(self, layout: Sequence[str]) -> bool:
        return layout == MBART

    def _flags(self) -> Corruption:
        cfg = self.cfg
        return Corruption(
            mask=cfg.mask,
            mask_length=str(cfg.mask_length),
            poisson_lambda=cfg.poisson_lambda,
            replace_length=cfg.replace_length,
            mask_random=cfg.mask_random,
            insert=cfg.insert,
            rotate=cfg.rotate,
            permute_sentences=cfg.permute_sentences,
        )

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        if corpus.is_finished and self._has_tags:
            raise ValueError(
                "`language_tags` cannot be added to finished samples. Read the corpus "
                "with a `binarized` or `text` node"
            )
        return super().finish(corpus, split)

    def samples(self, corpus: RecipeCorpus, split: str, seed: int) -> DatasetView:
        flags, node = self._flags(), corpus.node
        blocks = self._blocks(corpus, split, seed)
        blocks.shuffle = self.cfg.shuffle_instance is not False
        has_words = flags.mask and flags.mask_length != "subword"
        noise = Corrupt(
            flags,
            self.dictionary("source"),
            self.whole_words(node) if has_words else None,
            full_stop=self._full_stop(node),
            seed=seed,
        )
        return blocks.map(noise)

    def _blocks(self, corpus: RecipeCorpus, split: str, seed: int) -> DatasetView:
        """Return the blocks of stock's ``denoising``, or ``multilingual_denoising``."""
        dictionary, lines = self.dictionary("source"), corpus.rows
        stated = line_lengths(lines)
        if self.shortens(split):
            stated = np.minimum(stated, self.cfg.tokens_per_sample)
        if self._has_tags:
            last, blank = self._tag(corpus.node), 1
        else:
            last, blank = dictionary.eos(), 0
            lines = lines.map(_StripEos(lines, last))
        mode = str(self.cfg.sample_break_mode)
        spans = block_spans(stated, self.block_size(2), mode, blank)
        lines = self.shortened(lines, split, seed)
        return FramedBlocks(lines, stated, spans, first=dictionary.bos(), last=last)

    def _tag(self, node: Node) -> int:
        if node.language is None:
            raise ValueError(
                "`language_tags: mbart` needs the corpus's language. Give it, as in "
                "`language: de`"
            )
        symbol = spelt(node.language, MBART, self.dictionary("source"))
        return self.token("source", symbol)

    def _full_stop(self, node: Node) -> int:
        """Return the token at which stock's --permute-sentences ends a sentence."""
        dictionary, tokenizer = self.dictionary("source"), self.tokenizer_of(node)
        is_gpt2 = choice(self.cfg, "bpe")[0] == "gpt2" or (
            tokenizer is not None and tokenizer.pieces([_GPT2_FULL_STOP])[0] == "."
        )
        return int(dictionary.index(_GPT2_FULL_STOP) if is_gpt2 else dictionary.eos())

    def unhonoured_flags(self) -> Mapping[str, str]:
        if self.cfg.permute:
            return {"--permute": "Remove it: fairseq accepts it, and does nothing"}
        return {}

    def collator(self, split: str) -> Collator:
        return DenoisingCollator(self.dictionary("source"))

    def from_stock(self, rows: DatasetView) -> DatasetView:
        return _TrueLengths(rows, self._flags())

    def finish_stock_split(self, rows: DatasetView, split: str) -> DatasetView:
        if self._has_tags:
            raise ValueError(
                f"the split {split!r} would be read from the data folder, with no "
                "language tags. Add it to the recipe, with its `language`"
            )
        return super().finish_stock_split(rows, split)


class Denoising(RecipeTask, DenoisingTask):
    ext_schema_class = DenoisingSchema

    @classmethod
    def ext_construct(cls, cfg: Any, **kwargs: Any) -> Any:
        cfg.shuffle_instance = getattr(cfg, "shuffle_instance", False)
        return cls(cfg, folder_dictionary(cfg))


register_recipe_task("ext_denoising", Denoising)
