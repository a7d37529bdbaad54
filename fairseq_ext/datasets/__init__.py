"""Datasets that compose, all subclasses of ``DatasetView``."""
