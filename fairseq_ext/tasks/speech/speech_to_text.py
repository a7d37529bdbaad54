"""``ext_speech_to_text``"""

from __future__ import annotations

from typing import Any

from fairseq.tasks.speech_to_text import SpeechToTextTask

from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.speech.audio_files import check_sample_rate

#: The entries of config.yaml that all folders of a recipe must agree on.
_SHARED = (
    *("input_feat_per_channel", "input_channels", "sample_rate", "use_sample_rate"),
    *("use_audio_input", "prepend_tgt_lang_tag", "prepend_bos_and_append_tgt_lang_tag"),
)
# fairseq's filter banks have a frame every 10 ms.
_FRAMES_PER_SECOND = 100


class SpeechSchema(TaskSchema):
    def __init__(self, task: Any, stock_class: Any = None) -> None:
        super().__init__(task, stock_class)
        cfg = task.data_cfg
        self._rate = cfg.use_sample_rate or cfg.sample_rate
        self.units_per_second = (
            self._rate if cfg.use_audio_input else _FRAMES_PER_SECOND
        )

    def check_folder(self, stock_task: Any, dataset: Any) -> None:
        ours, theirs = self.task.data_cfg, stock_task.data_cfg
        for name in _SHARED:
            if getattr(ours, name) != getattr(theirs, name):
                raise ValueError(
                    f"{name} is {getattr(theirs, name)} in {theirs.root}, but "
                    f"{getattr(ours, name)} in {ours.root}. Prepare the folders alike"
                )
        if stock_task.speaker_to_id != self.task.speaker_to_id:
            raise ValueError(
                f"the speakers of {theirs.root} are not those of {ours.root}"
            )
        if ours.use_audio_input:
            if ours.use_sample_rate is None:  # Otherwise fairseq resamples.
                check_sample_rate(getattr(dataset, "audio_paths", ()), self._rate)
        elif (
            size := dataset[0].source.shape[-1]
        ) != ours.input_feat_per_channel * ours.input_channels:
            raise ValueError(
                f"the features in {theirs.root} have size {size}, but {ours.root} sets "
                f"input_feat_per_channel to {ours.input_feat_per_channel}. "
                "Extract them alike"
            )


class SpeechToText(RecipeTask, SpeechToTextTask):
    ext_schema_class = SpeechSchema


register_recipe_task("ext_speech_to_text", SpeechToText)
