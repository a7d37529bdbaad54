"""Changing the weights of a mix while a run goes on."""
