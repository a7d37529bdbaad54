"""Arithmetic and file formats, on NumPy alone."""
