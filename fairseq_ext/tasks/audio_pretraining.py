"""``ext_audio_pretraining``"""

from __future__ import annotations

from fairseq.tasks.audio_pretraining import AudioPretrainingTask

from fairseq_ext.tasks.audio_files import AudioSchema
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task


class AudioPretraining(RecipeTask, AudioPretrainingTask):
    ext_schema_class = AudioSchema


register_recipe_task("ext_audio_pretraining", AudioPretraining)
