"""From sums by corpus to the metrics that fairseq logs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from fairseq.logging import metrics
from sacrebleu.metrics import BLEU

from fairseq_ext.core.errors import printable
from fairseq_ext.metrics import sums

# Priorities, which order a line of the log. These come after fairseq's own.
_MEANS, _SHARES, _LOSSES, _SCORES = 1700, 1800, 1900, 2000


class _Score(NamedTuple):
    """A validation score that is computed from a corpus's sums over the whole split."""

    name: str
    of_sums: Callable[[list[int]], float]
    digits: int


def _percentage(counts: list[int]) -> float:
    return 100 * counts[0] / counts[1] if counts[1] else math.nan


def _bleu(counts: list[int]) -> float:
    matches, ngrams = counts[:4], counts[4:8]
    length, reference_length = counts[8:]
    return BLEU.compute_bleu(
        matches, ngrams, length, reference_length, smooth_method="exp"
    ).score


_SCORE_OF_KEY = {
    sums.BLEU: _Score("bleu", _bleu, 2),
    sums.ACCURACY: _Score("accuracy", _percentage, 2),
    sums.WER: _Score("wer", _percentage, 3),
}


def log_metrics(
    logs: Sequence[sums.Log], names: Sequence[str], *, is_training: bool
) -> None:
    """Log the metrics by corpus of one update, or of one step of validation."""
    names = list(map(printable, names))
    losses, tokens = sums.total(logs, sums.LOSS, len(names)).T.tolist()
    total = sum(tokens)
    for name, loss, count in zip(names, losses, tokens, strict=True):
        if total:
            metrics.log_scalar(f"share/{name}", count / total, total, _SHARES, round=5)
        if count:
            bits = loss / count / math.log(2)
            metrics.log_scalar(f"nll_loss/{name}", bits, count, _LOSSES, round=3)
    if not is_training:
        metrics.log_derived("mean_nll_loss", partial(_mean_loss, names), _MEANS)
    for key, score in _SCORE_OF_KEY.items():
        if any(key in log for log in logs):
            _log_score(score, names, sums.total(logs, key, len(names)))


def _log_score(score: _Score, names: Sequence[str], table: torch.Tensor) -> None:
    for name, counts in zip(names, table, strict=True):
        if counts.any():
            metrics.log_scalar_sum(f"_{score.name}/{name}", counts, _SCORES)
            own = partial(_mean_score, score, [name])
            metrics.log_derived(f"{score.name}/{name}", own, _SCORES)
    mean = partial(_mean_score, score, names)
    metrics.log_derived(f"mean_{score.name}", mean, _MEANS)


def _mean(values: list[float], digits: int) -> float:
    known = [value for value in values if not math.isnan(value)]
    return round(statistics.fmean(known), digits) if known else math.nan


def _mean_loss(names: Sequence[str], meters: Any) -> float:
    found = (meters.get(f"nll_loss/{name}") for name in names)
    return _mean([meter.avg for meter in found if meter and meter.count], 3)


def _mean_score(score: _Score, names: Sequence[str], meters: Any) -> float:
    found = (meters.get(f"_{score.name}/{name}") for name in names)
    # A meter that has been reset holds the number 0.
    counts = [meter.sum for meter in found if meter and torch.is_tensor(meter.sum)]
    return _mean([score.of_sums(own.long().tolist()) for own in counts], score.digits)
