"""The tasks. They are imported here, as fairseq does not always scan this folder."""

from fairseq_ext.tasks.speech import (
    audio_finetuning,  # noqa: F401
    audio_pretraining,  # noqa: F401
    hubert_pretraining,  # noqa: F401
    speech_to_text,  # noqa: F401
)
from fairseq_ext.tasks.text import (
    denoising,  # noqa: F401
    language_modeling,  # noqa: F401
    masked_lm,  # noqa: F401
    sentence_prediction,  # noqa: F401
    translation,  # noqa: F401
)
