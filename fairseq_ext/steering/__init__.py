"""Seeing each corpus during a run, and changing the mix as the run goes."""
