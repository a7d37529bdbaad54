"""Everything that reads users' files.

Bad input raises ``ValueError`` (``FileNotFoundError`` for a missing file) with the
file, the line and the fix.
"""
