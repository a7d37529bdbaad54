"""Recipes: reading and checking the YAML, then building datasets from it."""
