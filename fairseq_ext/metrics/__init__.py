"""``--corpus-metrics``: losses and scores for each corpus."""
