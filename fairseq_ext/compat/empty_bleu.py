"""Gives empty hypotheses a BLEU of 0.

TranslationTask.reduce_metrics (0.12.2 and main) passes over a batch with no word in
any hypothesis. Its references then escape the brevity penalty, and if all batches are
so, as early in training, ``--best-checkpoint-metric bleu`` raises KeyError.
"""

import functools
import sys
from typing import Any

from .source import mentions

_WORDS = "_bleu_totals_0"


def score_empty_hypotheses() -> bool:
    """Gets such a batch past fairseq's test, with a count too small to alter a sum."""
    if not mentions("fairseq.tasks.translation", "if max(totals) > 0:"):
        return False
    from fairseq.tasks.translation import TranslationTask

    reduce = TranslationTask.reduce_metrics

    @functools.wraps(reduce)
    def reduce_metrics(self: Any, logging_outputs: Any, criterion: Any) -> Any:
        words = [log.get(_WORDS) for log in logging_outputs]
        if words and all(count is not None and count == 0 for count in words):
            first, *rest = logging_outputs
            logging_outputs = [{**first, _WORDS: sys.float_info.min}, *rest]
        return reduce(self, logging_outputs, criterion)

    TranslationTask.reduce_metrics = reduce_metrics
    return True
