"""The saved position, and whether it still holds."""
