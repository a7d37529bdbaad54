"""Handing out the batches of an epoch."""
