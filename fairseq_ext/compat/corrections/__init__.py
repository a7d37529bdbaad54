"""Patches that change fairseq's results, where it runs but computes the wrong thing."""
