"""Running a model over one corpus, with a line of output for each of its lines."""
