"""The splits of ``ext_translation`` that the data folder holds."""

from __future__ import annotations

import os
from typing import Any

from fairseq_ext.recipe.building.preprocessed import find_prefix
from fairseq_ext.recipe.nodes import Node, TextNode
from fairseq_ext.tasks.splits import Splits
from fairseq_ext.tasks.text.translation_schema import TranslationSchema


class TranslationSplits(Splits):
    schema: TranslationSchema

    def from_data_folder(self, split: str, **kwargs: Any) -> Any:
        """Use our faster readers wherever they give the stock loader's rows."""
        if text := self._raw_text(split):
            return self.from_node(split, text, decodes=True)
        folder, pair = self.settings.data_folder, self.schema.pair
        if (
            not self.is_binarized(split)
            or (kwargs.get("combine") and find_prefix(folder, f"{split}1", pair))
            or self.refused_flags(split)
            # Stock then plans with sizes that are one too large.
            or self.settings.cfg.truncate_source
        ):
            self._check_tags_fit(split)
            return super().from_data_folder(split, **kwargs)
        return self.from_node(split, self.folder_node(split), decodes=False)

    def _check_tags_fit(self, split: str) -> None:
        refused = self.schema.refused_flags(split)
        for flag in ("--load-alignments", "--num-batch-buckets"):
            if refused[flag] and self.schema.language_tags:
                raise ValueError(
                    f"{flag} cannot be honoured with `language_tags`. Remove it"
                )
            if refused[flag] and self.schema.prepends_bos:
                raise ValueError(
                    f"{flag} cannot be honoured with --prepend-bos. Remove one"
                )

    def _raw_text(self, split: str) -> Node | None:
        """Return a node for a split that is only there as text, when decoding."""
        settings, (source, target) = self.settings, self.schema.pair
        if self.schema.trained is None or settings.get("generation", "replace_unk"):
            return None
        is_raw = str(settings.get("dataset", "dataset_impl")) == "raw"
        if not is_raw and self.is_binarized(split):
            return None
        for name in (f"{split}.{source}-{target}", f"{split}.{target}-{source}", split):
            prefix = settings.data_folder / name
            if os.path.isfile(f"{prefix}.{source}") and self.card.codec is not None:
                return TextNode(
                    name=split,
                    where=str(prefix),
                    paths=[prefix],
                    tokenizer=self.card.codec.input(frames=True),
                )
        return None
