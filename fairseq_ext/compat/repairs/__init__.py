"""Patches without which fairseq fails to run, or to read its own files."""
