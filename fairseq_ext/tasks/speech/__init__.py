"""The tasks that train on audio."""
