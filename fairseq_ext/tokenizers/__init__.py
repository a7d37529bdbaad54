"""Tokenizers, and the encoder that turns their tokens into cached ids."""

from fairseq_ext.tokenizers.base import UNKNOWN, WORD_START, Tokenizer
from fairseq_ext.tokenizers.plain import SpaceTokenizer
from fairseq_ext.tokenizers.sentencepiece import SentencePieceTokenizer
from fairseq_ext.tokenizers.spec import TokenizerSpec, make_tokenizer

__all__ = [
    "UNKNOWN",
    "WORD_START",
    "SentencePieceTokenizer",
    "SpaceTokenizer",
    "Tokenizer",
    "TokenizerSpec",
    "make_tokenizer",
]
