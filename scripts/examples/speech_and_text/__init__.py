"""One model that transcribes speech, and also learns its language from plain text.

fairseq-ext vocab --task ext_speech_to_text --recipe mix.yaml --dest DATA \
    --sentencepiece 1000
fairseq-train DATA --user-dir scripts/examples/speech_and_text \
    --task ext_speech_to_text --recipe mix.yaml --one-corpus-batches \
    --arch speech_and_text --max-tokens 40000 --find-unused-parameters

mix.yaml, beside this file, gives each of the two its own budget for a batch.
"""

from pathlib import Path
from typing import Any

import torch
from fairseq.models import register_model, register_model_architecture
from fairseq.models.speech_to_text.s2t_transformer import (
    S2TTransformerModel,
    s2t_transformer_s,
)

import fairseq_ext as fx


def masked_lines(task: Any, split: str, text: str) -> fx.DatasetView:
    """Return pairs of a line with some words masked, and that line whole."""
    folder, words = Path(task.args.recipe).parent, task.target_dictionary
    lines = fx.TextDataset(folder / text, words, tokenizer=folder / "spm.model")
    masking = fx.transforms.WordMask(
        0.3, fx.transforms.Words(words), words.index("<mask>")
    )
    pairs = fx.ZipDataset({"source": lines, "target": lines}).map(masking)
    return pairs.collate(fx.TranslationCollator(words, left_pad_source=False))


class FramesOrTokens(torch.nn.Module):
    """The encoder's first layer: convolutions for speech, and embeddings for text."""

    def __init__(self, convolutions: Any, embeddings: Any) -> None:
        super().__init__()
        self.convolutions, self.embeddings = convolutions, embeddings

    def forward(self, source: torch.Tensor, lengths: torch.Tensor) -> Any:
        if source.is_floating_point():
            return self.convolutions(source, lengths)
        return self.embeddings(source).transpose(0, 1), lengths


@register_model("speech_and_text")
class SpeechAndText(S2TTransformerModel):
    @classmethod
    def build_model(cls, args: Any, task: Any) -> Any:
        model = super().build_model(args, task)
        encoder, embeddings = model.encoder, model.decoder.embed_tokens
        encoder.subsample = FramesOrTokens(encoder.subsample, embeddings)
        return model


register_model_architecture("speech_and_text", "speech_and_text")(s2t_transformer_s)
