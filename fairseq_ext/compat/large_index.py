from .repairs.large_index import unwrapped_offsets  # noqa: F401  # SHIM
