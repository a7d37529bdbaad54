"""``ext_speech_to_text``"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.tasks.speech_to_text import SpeechToTextTask

from fairseq_ext.formats.audio import Sound, holds_features
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.speech import s2t_manifests
from fairseq_ext.tasks.speech.filter_banks import frames_in, sample_rate_of
from fairseq_ext.tasks.speech.s2t_schema import (
    CONFIG_FILE,
    DEFAULT_CONFIG,
    SpeechToTextSchema,
)


class SpeechToText(RecipeTask, SpeechToTextTask):
    ext_schema_class = SpeechToTextSchema

    @classmethod
    def ext_construct(cls, cfg: Any, **kwargs: Any) -> Any:
        if cfg.config_yaml != CONFIG_FILE or Path(cfg.data, CONFIG_FILE).exists():
            return super().ext_construct(cfg, **kwargs)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, CONFIG_FILE)).write_bytes(DEFAULT_CONFIG)
            with run.changed(cfg, config_yaml=str(path)):
                return super().ext_construct(cfg, **kwargs)

    def get_interactive_tokens_and_lengths(
        self, lines: list[str], encode_fn: Any
    ) -> Any:
        if any(map(holds_features, lines)):
            return super().get_interactive_tokens_and_lengths(lines, encode_fn)
        rate = sample_rate_of(self.data_cfg)
        samples = np.array([Sound.read(path, rate).length for path in lines])
        return lines, frames_in(samples, self.data_cfg).tolist()

    def build_dataset_for_inference(self, *args: Any, **kwargs: Any) -> Any:
        dataset = super().build_dataset_for_inference(*args, **kwargs)
        s2t_manifests.read_without_torchaudio(dataset)
        return dataset


register_recipe_task("ext_speech_to_text", SpeechToText)
