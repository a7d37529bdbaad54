"""Recognising text, or a dictionary, that is already tokenised.

Each way of tokenising leaves marks that raw text lacks. This table serves all who look
for them: a recipe under ``--bpe``, the input of decoding, and the warning about
``<unk>``.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

#: A dictionary belongs to a scheme if over this share of its symbols are marked.
_MARKED_SYMBOLS = 0.1
_SAMPLED_SYMBOLS = 5000


class Scheme(NamedTuple):
    """The marks that one family of tokenizers leaves in text."""

    #: Its tokens, as a message calls them.
    name: str
    #: Matches a line of its output.
    pattern: str
    #: A corpus is tokenised if over this share of its lines match.
    share: float
    #: The value of a recipe's ``tokenizer`` that gives such tokens, for messages.
    setting: str = ""

    def marks(self, line: str) -> bool:
        return re.search(self.pattern, line) is not None

    def is_in(self, lines: Sequence[str]) -> bool:
        """Say whether a sample of a corpus's lines is tokenised this way."""
        return sum(map(self.marks, lines)) > self.share * len(lines)


BPE = Scheme("BPE pieces", r"\S@@ ", 0.01, "{bpe: CODES}")
SENTENCEPIECE = Scheme("SentencePiece's pieces", "\u2581", 0.5, "MODEL")
BYTE_LEVEL = Scheme("byte-level pieces", "(^| )\u0120", 0.5, "tokenizer.json")
GPT2_IDS = Scheme("GPT-2's ids", r"^[\d\s]+$", 0.99, "{gpt2: FOLDER}")
WORDPIECE = Scheme("WordPiece's pieces", r" ##\w", 0.01, "tokenizer.json")
MOSES = Scheme("Moses's words", r" @-@ | &apos;| &quot; ", 0.01, "{moses: true}")
NLTK = Scheme("NLTK's words", r"\w [.,]( |$)", 0.3)

#: The schemes whose tokens are parts of words.
SUBWORDS = (BPE, SENTENCEPIECE, BYTE_LEVEL, GPT2_IDS, WORDPIECE)

#: The scheme of each value of fairseq's ``--bpe`` and ``--tokenizer``.
BY_FLAG = {
    "sentencepiece": SENTENCEPIECE,
    "bytes": SENTENCEPIECE,
    "byte_bpe": SENTENCEPIECE,
    "characters": SENTENCEPIECE,
    "subword_nmt": BPE,
    "fastbpe": BPE,
    "gpt2": GPT2_IDS,
    "hf_byte_bpe": GPT2_IDS,
    "bert": WORDPIECE,
    "moses": MOSES,
    "nltk": NLTK,
}


def of_symbols(symbols: Sequence[str]) -> Scheme | None:
    """Return the subword scheme of a dictionary's symbols, if they show one."""
    # With a space on each side, a symbol looks as it does within a line.
    sample = [f" {symbol} " for symbol in symbols[:_SAMPLED_SYMBOLS]]
    for scheme in SUBWORDS:
        if sum(map(scheme.marks, sample)) > _MARKED_SYMBOLS * len(sample):
            return scheme
    return None
