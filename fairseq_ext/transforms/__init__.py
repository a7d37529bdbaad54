"""The built-in maps, for ``dataset.map(...)``. They work on whole batches of tokens."""

from fairseq_ext.transforms.edits import Append, Prepend, Swap, Truncate
from fairseq_ext.transforms.noise import WordDropout, WordMask, WordShuffle
from fairseq_ext.transforms.words import Words

__all__ = [
    "Append",
    "Prepend",
    "Swap",
    "Truncate",
    "WordDropout",
    "WordMask",
    "WordShuffle",
    "Words",
]
