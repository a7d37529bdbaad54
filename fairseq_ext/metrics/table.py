"""The table of BLEU and chrF by corpus with which ``fairseq-generate`` ends."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from fairseq_ext.epochs.report import aligned

#: A hypothesis and its reference, both as text.
Scored = tuple[str, str]


def score_table(corpora: Mapping[str, Sequence[Scored]], scoring: Any) -> str:
    """Return sacreBLEU's signatures, then each corpus's scores and their plain mean.

    Args:
        scoring: The settings of ``--scoring``, which may choose BLEU's tokenizer.
    """
    tokenizer = str(getattr(scoring, "sacrebleu_tokenizer", "13a"))
    bleu = BLEU(
        lowercase=bool(getattr(scoring, "sacrebleu_lowercase", False)),
        tokenize="char" if getattr(scoring, "sacrebleu_char_level", 0) else tokenizer,
        force=True,  # Otherwise each corpus of tokenised text repeats a warning.
    )
    metrics = {"BLEU": bleu, "chrF": CHRF()}
    lines, scored = [["corpus", "rows", *metrics]], []
    for name, rows in corpora.items():
        cells = ["-"] * len(metrics)
        if rows:
            hypotheses, references = map(list, zip(*rows, strict=True))
            scored.append(
                [
                    m.corpus_score(hypotheses, [references]).score
                    for m in metrics.values()
                ]
            )
            cells = [f"{score:.2f}" for score in scored[-1]]
        lines.append([name, f"{len(rows):,}", *cells])
    means = map(statistics.fmean, zip(*scored, strict=True))
    lines.append(["mean", "", *(f"{mean:.2f}" for mean in means)])
    signatures = [f"{name}: {m.get_signature()}" for name, m in metrics.items()]
    return "\n".join([*signatures, aligned(lines)])
