"""``ext_audio_pretraining``"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from fairseq.tasks.audio_pretraining import AudioPretrainingTask

from fairseq_ext.recipe.schema import Schema
from fairseq_ext.tasks.audio_files import check_sample_rate, spread
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task


class AudioSchema(Schema):
    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.units_per_second = task.cfg.sample_rate

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        cfg = self.task.cfg
        return {
            "--num-batch-buckets": cfg.num_batch_buckets,
            "--multi-corpus-keys": getattr(cfg, "multi_corpus_keys", None),
            "--subsample": getattr(cfg, "subsample", 1) not in (None, 1),
        }

    def check_folder(self, stock_task: Any, dataset: Any) -> None:
        if hasattr(dataset, "text_compressor"):
            names = [dataset.fnames[row] for row in spread(len(dataset))]
            names = [name.as_py() if hasattr(name, "as_py") else name for name in names]
            paths = [
                os.path.join(dataset.root_dir, dataset.text_compressor.decompress(name))
                for name in names
            ]
            check_sample_rate(paths, self.task.cfg.sample_rate)


class AudioPretraining(RecipeTask, AudioPretrainingTask):
    ext_schema_class = AudioSchema


register_recipe_task("ext_audio_pretraining", AudioPretraining)
