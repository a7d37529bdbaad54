"""The tasks that train on text."""
