"""The ``fairseq-ext`` program, and the commands that run without fairseq.

This package is also installed as ``_fairseq_ext_launcher``, so that it can start
without importing ``fairseq_ext``. Imports within it are therefore relative.
"""
