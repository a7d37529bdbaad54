"""Gives empty hypotheses a BLEU of 0.

TranslationTask.reduce_metrics (0.12.2 and main) skips a batch whose hypotheses are
all empty. Its references are then missing from the brevity penalty. If every batch is
skipped, as early in training, ``--best-checkpoint-metric bleu`` raises KeyError.
"""

import functools
import sys
from typing import Any

from ..source import mentions

_WORD_COUNT = "_bleu_totals_0"


def score_empty_hypotheses() -> bool:
    """Give such a batch a count of words above 0, but too small to alter a sum."""
    if not mentions("fairseq.tasks.translation", "if max(totals) > 0:"):
        return False
    from fairseq.tasks.translation import TranslationTask

    reduce = TranslationTask.reduce_metrics

    @functools.wraps(reduce)
    def reduce_metrics(self: Any, logging_outputs: Any, criterion: Any) -> Any:
        words = [log.get(_WORD_COUNT) for log in logging_outputs]
        if words and all(count is not None and count == 0 for count in words):
            first, *rest = logging_outputs
            logging_outputs = [{**first, _WORD_COUNT: sys.float_info.min}, *rest]
        return reduce(self, logging_outputs, criterion)

    TranslationTask.reduce_metrics = reduce_metrics
    return True
