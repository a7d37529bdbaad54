"""Keeps ``--eval-bleu`` from spoiling the training of BART and mBART.

TranslationTask.build_model (0.12.2 and main) makes a generator for validation, which
tells the model its beam size. From then on BARTModel takes every batch for groups of
beams, and lets each group attend to its first row's source alone. So training and the
validation loss use the wrong sources, or fail if the beam does not divide the batch.
"""

import functools
from typing import Any

from ..source import mentions


def train_bart_without_beams() -> bool:
    """Reset the model's beam size. Validation still decodes to the same hypotheses."""
    if not mentions("fairseq.models.bart.model", "self.encoder._reorder_encoder_out"):
        return False
    from fairseq.models.bart import BARTModel
    from fairseq.tasks.translation import TranslationTask

    build = TranslationTask.build_model

    @functools.wraps(build)
    def build_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = build(self, *args, **kwargs)
        if isinstance(model, BARTModel):
            model.set_beam_size(1)
            vars(model.encoder).pop("reorder_encoder_out", None)
        return model

    TranslationTask.build_model = build_model
    return True
