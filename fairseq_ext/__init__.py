"""Corpus mixing and composable datasets for fairseq."""

from fairseq_ext.compat import require_fairseq

require_fairseq()
