"""The parts of scripts/benchmark.py. Each has a function ``run``."""
