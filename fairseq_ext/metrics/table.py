"""The table of BLEU and chrF by corpus with which ``fairseq-generate`` ends."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from fairseq_ext.core.languages import language_by_script
from fairseq_ext.core.plain_text import aligned

#: A hypothesis and its reference, both as text.
Scored = tuple[str, str]


def score_table(
    corpora: Mapping[str, Sequence[Scored]],
    tokenizers: Sequence[str | None],
    scoring: Any,
) -> str:
    """Return sacreBLEU's signatures, then each corpus's scores and their plain mean.

    Args:
        tokenizers: BLEU's for each corpus. None leaves it to the references' script.
        scoring: The settings of ``--scoring``.
    """

    @functools.cache
    def bleu(tokenizer: str) -> BLEU:
        is_by_character = getattr(scoring, "sacrebleu_char_level", False)
        return BLEU(
            lowercase=bool(getattr(scoring, "sacrebleu_lowercase", False)),
            tokenize="char" if is_by_character else tokenizer,
            force=True,  # Otherwise each corpus of tokenised text repeats a warning.
        )

    chrf, lines, scored = CHRF(), [["corpus", "rows", "BLEU", "chrF"]], []
    users: dict[BLEU, list[str]] = {}
    for (name, rows), tokenizer in zip(corpora.items(), tokenizers, strict=True):
        cells = ["-", "-"]
        if rows:
            hypotheses, references = map(list, zip(*rows, strict=True))
            own = bleu(tokenizer or language_by_script(references).bleu)
            users.setdefault(own, []).append(name)
            scored.append(
                [m.corpus_score(hypotheses, [references]).score for m in (own, chrf)]
            )
            cells = [f"{score:.2f}" for score in scored[-1]]
        lines.append([name, f"{len(rows):,}", *cells])
    means = map(statistics.fmean, zip(*scored, strict=True))
    lines.append(["mean", "", *(f"{mean:.2f}" for mean in means)])
    signatures = [
        f"BLEU: {own.get_signature()}"
        + (f" for {', '.join(names)}" if len(users) > 1 else "")
        for own, names in users.items()
    ]
    return "\n".join([*signatures, f"chrF: {chrf.get_signature()}", aligned(lines)])
