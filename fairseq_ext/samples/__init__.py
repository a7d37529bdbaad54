"""Samples and batches as values: their columns, copies, padding and transport."""
