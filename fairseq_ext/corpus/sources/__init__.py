"""Datasets that make rows: from files, a description or an iterable."""
