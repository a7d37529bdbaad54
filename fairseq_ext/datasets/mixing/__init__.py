"""Corpora mixed by ratios or by weights."""
