"""Makes ``--no-repeat-ngram-size`` work without fairseq's CUDA extension.

NGramRepeatBlock._no_repeat_ngram (0.12.2 and main) takes a hypothesis's last tokens
from the end of its buffer, which is still padding, and so never finds a repeat.
"""

import math

from torch import Tensor

from ..source import mentions


def block_repeated_ngrams() -> bool:
    """Replace the method by one that reads only the tokens written so far."""
    if not mentions("fairseq.ngram_repeat_block", "tokens.cpu().tolist()"):
        return False
    from fairseq.ngram_repeat_block import NGramRepeatBlock

    NGramRepeatBlock._no_repeat_ngram = _no_repeat_ngram
    return True


def _no_repeat_ngram(  # type: ignore[no-untyped-def]
    self,  # noqa: ANN001  (TorchScript infers this type, and refuses Any)
    tokens: Tensor,
    lprobs: Tensor,
    bsz: int,
    beam_size: int,
    step: int,
) -> Tensor:
    size = self.no_repeat_ngram_size
    if step >= size:
        written = tokens[:, 1 : step + 1]  # Column 0 only starts the decoder.
        ngrams = written.unfold(1, size, 1)
        last_tokens = written[:, step + 1 - size :].unsqueeze(1)
        found = (ngrams[:, :, : size - 1] == last_tokens).all(2).nonzero()
        rows, starts = found[:, 0], found[:, 1]
        lprobs[rows, written[rows, starts + size - 1]] = -math.inf
    return lprobs
