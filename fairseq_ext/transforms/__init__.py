"""The built-in maps, for ``dataset.map(...)``. They work on whole batches."""

from fairseq_ext.tokenizers.seams import Seam
from fairseq_ext.transforms.audio import Noise, Speed
from fairseq_ext.transforms.edits import Append, Prepend, Swap, Truncate
from fairseq_ext.transforms.join import Join
from fairseq_ext.transforms.noise import WordDropout, WordMask, WordShuffle
from fairseq_ext.transforms.spans import SpanMask
from fairseq_ext.transforms.words import Words

__all__ = [
    "Append",
    "Join",
    "Noise",
    "Prepend",
    "Seam",
    "SpanMask",
    "Speed",
    "Swap",
    "Truncate",
    "WordDropout",
    "WordMask",
    "WordShuffle",
    "Words",
]
