"""Giving a corpus a ``max_tokens`` of its own."""

from __future__ import annotations

import numpy as np

from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.samples.rows import Samples


class _Budget(Transform):
    """Changes no sample. As a step, it stays with its corpus in any mix or slice."""

    changes_lengths = False

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        return samples


def with_budget(rows: Corpus, max_tokens: int | None) -> Corpus:
    """Give the budget to each corpus of ``rows`` that has none yet."""
    if max_tokens is None:
        return rows
    budget = _Budget(max_tokens)
    return rows.each_corpus(lambda c: c if all(c.budgets) else c.mapped(budget))
