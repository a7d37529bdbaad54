"""Ways to cut a line into tokens."""

from fairseq_ext.tokenizers.base import UNKNOWN, WORD_START, Tokenizer
from fairseq_ext.tokenizers.plain import (
    DelimiterTokenizer,
    FunctionTokenizer,
    SpaceTokenizer,
)
from fairseq_ext.tokenizers.sentencepiece import SentencePieceTokenizer
from fairseq_ext.tokenizers.settings import make_tokenizer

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
