"""A mix as one flat record: its corpora, and how an epoch is shared among them."""
