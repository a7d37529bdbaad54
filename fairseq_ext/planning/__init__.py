"""Which rows go in which batches."""
