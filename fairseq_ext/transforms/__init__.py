"""The built-in maps, for ``dataset.map(...)``. They work on whole batches of tokens."""

from fairseq_ext.tokenizers.seams import Seam
from fairseq_ext.transforms.edits import Append, Prepend, Swap, Truncate
from fairseq_ext.transforms.join import Join
from fairseq_ext.transforms.noise import WordDropout, WordMask, WordShuffle
from fairseq_ext.transforms.spans import SpanMask
from fairseq_ext.transforms.words import Words

__all__ = [
    "Append",
    "Join",
    "Prepend",
    "Seam",
    "SpanMask",
    "Swap",
    "Truncate",
    "WordDropout",
    "WordMask",
    "WordShuffle",
    "Words",
]
