"""Readers of users' files: lines, tables, manifests, dictionaries and word vectors.

Bad input raises ``ValueError`` (``FileNotFoundError`` for a missing file) with the
file, the line and the fix.
"""
