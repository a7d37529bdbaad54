"""The folder of derived files: its keys, its entries and their locks."""
