"""Refusing, before it starts, work that would not fit in memory."""

import os
import resource


def require_memory(size: int, what: str, fix: str) -> None:
    """Raise if ``size`` bytes are over half of what this process could ever have."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    allowed, _ = resource.getrlimit(resource.RLIMIT_AS)
    if allowed != resource.RLIM_INFINITY:
        limit = min(limit, allowed)
    if size > limit // 2:
        raise ValueError(
            f"{what} needs about {size / 1e9:,.1f} GB of memory, over half of the "
            f"{limit / 1e9:,.1f} GB that this process can have. {fix}"
        )
