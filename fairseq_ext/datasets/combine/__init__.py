"""Datasets that join, change, collate or keep rows."""
