"""Other people's datasets inside ours, and ours inside theirs."""
