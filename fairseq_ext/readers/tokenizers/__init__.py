"""Ways to cut a line into tokens."""

from fairseq_ext.readers.tokenizers.base import UNKNOWN, WORD_START, Tokenizer
from fairseq_ext.readers.tokenizers.pieces import SentencePieceTokenizer
from fairseq_ext.readers.tokenizers.plain import (
    DelimiterTokenizer,
    FunctionTokenizer,
    SpaceTokenizer,
)
from fairseq_ext.readers.tokenizers.settings import make_tokenizer

__all__ = [
    "UNKNOWN",
    "WORD_START",
    "DelimiterTokenizer",
    "FunctionTokenizer",
    "SentencePieceTokenizer",
    "SpaceTokenizer",
    "Tokenizer",
    "make_tokenizer",
]
