"""``--corpus-metrics``: sums by corpus in a step, and fairseq's metrics from them."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import sacrebleu
import torch
from fairseq.criterions.masked_lm import MaskedLmLoss
from fairseq.logging import metrics

from fairseq_ext.metrics.row_losses import Heard, listener_of, replaced

#: Keys of the logging output. Each holds one tensor with a row for each corpus, which
#: fairseq adds up over batches and ranks.
LOSSES, NGRAMS = "_corpus_losses", "_corpus_ngrams"
_MEAN, _SHARES, _LOSSES, _BLEU = 1700, 1800, 1900, 2000  # After fairseq's own.


def counted(
    step: Callable[[], Any],
    sample: Any,
    criterion: Any,
    corpora: int,
    *,
    is_mixed: bool,
) -> Any:
    """Run a step, and add the sums by corpus to its logging output.

    Args:
        is_mixed: Whether a batch may hold several corpora. If not, any criterion does.
    """
    listener = listener_of(criterion) if is_mixed else None
    heard: Heard = []
    with (
        listener.listening(heard) if listener else contextlib.nullcontext(),
        _scored() as texts,
    ):
        loss, size, log = step()
    owners = sample["corpus"] if corpora > 1 else torch.zeros(1, dtype=torch.long)
    if listener:
        amounts = torch.stack(
            [c.float() for c in listener.by_row(criterion, sample, heard[-1])], 1
        )
    else:
        tokens = (
            size if isinstance(criterion, MaskedLmLoss) else log.get("ntokens", size)
        )
        total = log.get("nll_loss", log.get("loss", loss))
        amounts = torch.stack([_on(loss.device, total), _on(loss.device, tokens)])[None]
    sums = amounts.new_zeros(corpora, 2)
    log = {
        **log,
        LOSSES: sums.index_add(0, owners[: len(amounts)].to(sums.device), amounts),
    }
    if texts:
        score, hypotheses, references = texts[-1]
        ngrams = _ngrams(score, hypotheses, references, owners.tolist(), corpora)
        log[NGRAMS] = ngrams.to(loss.device)
    return loss, size, log


def _on(device: torch.device, value: Any) -> torch.Tensor:
    return torch.as_tensor(value).detach().to(device, torch.float32).sum()


@contextlib.contextmanager
def _scored() -> Iterator[list[Any]]:
    """Note what is given to sacreBLEU: the batch's text, in the order of its rows."""
    calls: list[Any] = []

    def noted(original: Any, *args: Any, **options: Any) -> Any:
        calls.append((partial(original, **options), *args))
        return original(*args, **options)

    with replaced(sacrebleu, "corpus_bleu", lambda original: partial(noted, original)):
        yield calls


def _ngrams(
    score: Any, hypotheses: Any, references: Any, owners: list[int], corpora: int
) -> torch.Tensor:
    sums = torch.zeros(corpora, 10)
    for corpus in set(owners):
        rows = [
            n for n in range(len(hypotheses)) if corpora == 1 or owners[n] == corpus
        ]
        own = score(
            [hypotheses[n] for n in rows], [[r[n] for n in rows] for r in references]
        )
        sums[corpus] = torch.tensor(
            [*own.counts, *own.totals, own.sys_len, own.ref_len]
        )
    return sums


def log_metrics(logs: Sequence[Any], names: Sequence[str], is_training: bool) -> None:
    """Turn the logging outputs of one update, or of validation, into metrics."""
    losses, tokens = _summed(logs, LOSSES).T.tolist()
    total = sum(tokens)
    for name, loss, count in zip(names, losses, tokens, strict=True):
        if total:
            metrics.log_scalar(f"share/{name}", count / total, total, _SHARES, round=5)
        if count:
            bits = loss / count / math.log(2)
            metrics.log_scalar(f"nll_loss/{name}", bits, count, _LOSSES, round=3)
    if not is_training:
        metrics.log_derived("mean_nll_loss", partial(_mean_loss, names), _MEAN)
    if any(NGRAMS in log for log in logs):
        for name, sums in zip(names, _summed(logs, NGRAMS), strict=True):
            if sums.any():
                metrics.log_scalar_sum(f"_ngrams/{name}", sums, _BLEU)
                metrics.log_derived(f"bleu/{name}", partial(_mean_bleu, [name]), _BLEU)
        metrics.log_derived("mean_bleu", partial(_mean_bleu, names), _MEAN)


def _summed(logs: Sequence[Any], key: str) -> torch.Tensor:
    return torch.stack([log[key].cpu() for log in logs if key in log]).double().sum(0)


def _mean(values: list[float], digits: int) -> float:
    return round(statistics.fmean(values), digits) if values else math.nan


def _mean_loss(names: Sequence[str], meters: Any) -> float:
    found = (meters.get(f"nll_loss/{name}") for name in names)
    return _mean([meter.avg for meter in found if meter and meter.count], 3)


def _mean_bleu(names: Sequence[str], meters: Any) -> float:
    found = (meters.get(f"_ngrams/{name}") for name in names)
    counts = [m.sum.long().tolist() for m in found if m and torch.is_tensor(m.sum)]
    compute = partial(sacrebleu.metrics.BLEU.compute_bleu, smooth_method="exp")
    return _mean([compute(c[:4], c[4:8], *c[8:]).score for c in counts], 2)
