"""Building datasets from a recipe's nodes."""
