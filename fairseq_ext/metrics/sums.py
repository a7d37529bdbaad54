"""Sums by corpus for one batch, which travel to the other ranks in fairseq's logs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import sacrebleu
import torch
from fairseq.criterions.masked_lm import MaskedLmLoss
from torch import Tensor

from fairseq_ext.metrics.criteria import Function, Recorder, wrapped

#: fairseq's logging output of one step.
Log = dict[str, Any]
#: The stock task's ``train_step`` or ``valid_step``, with its arguments bound. It
#: returns the loss, the sample size and the logging output.
Step = Callable[[], tuple[Tensor, Any, Log]]

LOSS, ACCURACY, WER, BLEU = (f"_corpus_{n}" for n in ("loss", "right", "wer", "bleu"))
#: Our keys in a log, each with its number of sums for a corpus. They are a numerator
#: and a denominator, or BLEU's 4 counts of matches, 4 of n-grams and 2 lengths.
WIDTHS = {LOSS: 2, ACCURACY: 2, WER: 2, BLEU: 10}


class _BleuCall(NamedTuple):
    """A call of ``sacrebleu.corpus_bleu``, with one batch's text in order of rows."""

    score: Function
    hypotheses: list[str]
    references: list[list[str]]


def run_step(
    step: Step,
    sample: Any,
    criterion: Any,
    corpora: int,
    *,
    is_mixed: bool,
    is_training: bool,
) -> tuple[tuple[Tensor, Any, Log], dict[str, Tensor]]:
    """Run a step. Return its result, and for each key a row of sums for each corpus.

    Args:
        is_mixed: Whether the batch may hold several corpora. If so, `Recorder` must
            know the criterion; otherwise the criterion's own sums serve.
    """
    recorder = Recorder.of(criterion) if is_mixed else None
    with contextlib.ExitStack() as stack:
        bleu_calls = stack.enter_context(_recording_bleu())
        if recorder:
            stack.enter_context(recorder.recording(is_training=is_training))
        loss, size, log = step()

    def whole_batch(*totals: Any) -> Tensor:
        tensors = (torch.as_tensor(total).detach() for total in totals)
        return torch.stack([t.to(loss.device).float().sum() for t in tensors])[None]

    if recorder:
        ratios = {LOSS: recorder.losses(sample)}
    else:
        # A masked LM's `ntokens` counts its input, and not the tokens that it predicts.
        is_masked = isinstance(criterion, MaskedLmLoss)
        tokens = size if is_masked else log.get("ntokens", size)
        ratios = {LOSS: whole_batch(log.get("nll_loss", log.get("loss", loss)), tokens)}
    if not is_training and {"ncorrect", "nsentences"} <= log.keys():
        ratios[ACCURACY] = (
            recorder.correct_labels()
            if recorder
            else whole_batch(log["ncorrect"], log["nsentences"])
        )
    if {"w_errors", "w_total"} <= log.keys():
        ratios[WER] = (
            recorder.word_errors().to(loss.device)
            if recorder
            else whole_batch(log["w_errors"], log["w_total"])
        )
    owners = sample["corpus"] if corpora > 1 else torch.zeros(1, dtype=torch.long)
    sums = {
        key: rows.new_zeros(corpora, 2).index_add(
            0, owners[: len(rows)].to(rows.device), rows
        )
        for key, rows in ratios.items()
    }
    if bleu_calls:
        sums[BLEU] = _ngrams(bleu_calls[-1], owners.tolist(), corpora).to(loss.device)
    return (loss, size, log), sums


@contextlib.contextmanager
def _recording_bleu() -> Iterator[list[_BleuCall]]:
    calls: list[_BleuCall] = []

    def record(corpus_bleu: Function, *texts: Any, **options: Any) -> Any:
        calls.append(_BleuCall(partial(corpus_bleu, **options), *texts))
        return corpus_bleu(*texts, **options)

    with wrapped(sacrebleu, "corpus_bleu", lambda original: partial(record, original)):
        yield calls


def _ngrams(call: _BleuCall, owners: list[int], corpora: int) -> Tensor:
    sums, every_row = torch.zeros(corpora, WIDTHS[BLEU]), range(len(call.hypotheses))
    for corpus in set(owners):
        rows = [row for row in every_row if corpora == 1 or owners[row] == corpus]
        bleu = call.score(
            [call.hypotheses[row] for row in rows],
            [[texts[row] for row in rows] for texts in call.references],
        )
        counts = [*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len]
        sums[corpus] = torch.tensor(counts)
    return sums


def packed(sums: Tensor) -> list[tuple[int, list[float]]]:
    """Return the number and the sums of each corpus that has any, as plain values.

    Where fairseq cannot add up a criterion's logs, it pickles those of all an update's
    batches into 16 KB. A pickled tensor takes 400 bytes, and more for every corpus.
    """
    return [(corpus, row) for corpus, row in enumerate(sums.tolist()) if any(row)]


def total(logs: Sequence[Log], key: str, corpora: int) -> Tensor:
    """Add up one key's sums, packed or not, over the logs of batches and ranks."""
    result = torch.zeros(corpora, WIDTHS[key], dtype=torch.float64)
    for sums in (log[key] for log in logs if key in log):
        if isinstance(sums, Tensor):
            result += sums.cpu()
        else:
            for corpus, row in sums:
                result[corpus] += torch.tensor(row)
    return result
