"""A task of your own that composes its training data in Python.

fairseq-train data-bin --user-dir scripts/examples/own_task --task translation_and_copy
"""

import os
from typing import Any

import torch
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

import fairseq_ext as fx


@register_task("translation_and_copy", dataclass=TranslationConfig)
class TranslationAndCopy(TranslationTask):
    """Trains on noisy pairs, on half a pass of copied targets, and on made-up rows."""

    def load_dataset(self, split: str, **kwargs: Any) -> None:
        if split != "train":
            return super().load_dataset(split, **kwargs)
        languages = self.cfg.source_lang, self.cfg.target_lang
        prefix = os.path.join(self.cfg.data, f"train.{'-'.join(languages)}.")
        source, target = (fx.BinarizedDataset(prefix + name) for name in languages)
        dropout = fx.transforms.WordDropout(0.1, fx.transforms.Words(self.src_dict))
        blank = torch.tensor([self.tgt_dict.eos()])
        corpora = {
            "pairs": fx.ZipDataset({"source": source, "target": target}).map(dropout),
            "copies": fx.ZipDataset({"source": target, "target": target}),
            "blanks": fx.SyntheticDataset({"source": blank, "target": blank}, 10),
        }
        mix = fx.ConcatDataset(corpora, [1, 0.5, 1])
        self.datasets[split] = mix.collate(fx.TranslationCollator(self.src_dict))
