"""The public classes that make one dataset of others, by constructing records."""
