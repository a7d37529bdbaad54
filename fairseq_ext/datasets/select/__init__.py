"""Datasets that choose or reorder rows."""
