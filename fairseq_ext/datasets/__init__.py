"""Datasets that compose, all on :class:`~.view.DatasetView`."""
