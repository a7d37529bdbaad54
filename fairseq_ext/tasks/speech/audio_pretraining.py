"""``ext_audio_pretraining``"""

from fairseq.tasks.audio_pretraining import AudioPretrainingTask

from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.speech.waveforms import WaveformSchema


class AudioPretraining(RecipeTask, AudioPretrainingTask):
    ext_schema_class = WaveformSchema


register_recipe_task("ext_audio_pretraining", AudioPretraining)
