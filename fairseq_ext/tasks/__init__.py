"""The tasks. Importing this package registers them, as fairseq may not scan it."""

from fairseq_ext.tasks import (  # noqa: F401
    audio_finetuning,
    audio_pretraining,
    denoising,
    hubert_pretraining,
    language_modeling,
    masked_lm,
    sentence_prediction,
    speech_to_text,
    translation,
)
