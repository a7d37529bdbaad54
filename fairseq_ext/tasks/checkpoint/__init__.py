"""The entries that we add to checkpoints, and decoding by them."""
