"""Datasets that join, change, collate or cache rows."""
