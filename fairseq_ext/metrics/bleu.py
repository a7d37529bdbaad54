"""Splitting text into words for BLEU, as each language needs.

fairseq uses sacreBLEU's ``13a`` for all. To that, a Chinese sentence is one word.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import sacrebleu

#: What ``<unk>`` becomes in a hypothesis and in a reference, so that it is one word and
#: never matches. These are fairseq's words.
UNKNOWN_WORDS = "UNKNOWNTOKENINHYP", "UNKNOWNTOKENINREF"
#: What those become where each character is a word: two characters for private use.
_UNKNOWN_CHARACTERS = "\ue000", "\ue001"


@functools.cache
def bleu_tokenizer(name: str) -> Callable[[str], str]:
    """Return one of sacreBLEU's tokenizers, which puts spaces between words."""
    try:
        tokenizer: Callable[[str], str] = sacrebleu.BLEU(tokenize=name).tokenizer
    except RuntimeError as error:
        if not name.endswith("-mecab"):
            raise
        raise ImportError(
            f"BLEU's tokenizer {name} needs MeCab. Run `pip install "
            f"'sacrebleu[{name.removesuffix('-mecab')}]'`, or score characters with "
            "--sacrebleu-tokenizer char"
        ) from error
    return tokenizer


def pooled_bleu(
    hypotheses: Sequence[str], references: Sequence[str], tokenizers: Sequence[str]
) -> sacrebleu.metrics.BLEUScore:
    """Return the BLEU of rows that each have the name of their own tokenizer."""
    found, wanted = (
        list(map(_tokenized, texts, tokenizers)) for texts in (hypotheses, references)
    )
    # Without `force`, sacreBLEU would warn that the text is tokenised.
    return sacrebleu.corpus_bleu(found, [wanted], tokenize="none", force=True)


def _tokenized(text: str, name: str) -> str:
    if name == "char":
        for word, character in zip(UNKNOWN_WORDS, _UNKNOWN_CHARACTERS, strict=True):
            text = text.replace(word, character)
    return bleu_tokenizer(name)(text.rstrip())
