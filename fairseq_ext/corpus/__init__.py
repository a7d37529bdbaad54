"""A corpus as one flat record: a source, the rows chosen from it, and its maps."""
