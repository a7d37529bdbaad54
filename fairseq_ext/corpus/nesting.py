"""Warnings for one of our datasets that is wrapped in someone else's."""

import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset

from fairseq_ext.samples.portable import Portable

logger = logging.getLogger(__name__)

#: Attributes in which fairseq's wrappers keep a copy of their dataset's sizes.
_SIZE_COPIES = {"sizes", "_sizes", "src_sizes", "sort_order"}
ADVICE = (
    "Put ours outermost: mix whole datasets, as in ConcatDataset([pairs, more_pairs]), "
    "or join columns with ZipDataset and give them a collator"
)


def held(holder: object, kind: type, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield the datasets of ``kind`` among an object's attributes, at any depth."""
    seen = {id(holder)} if seen is None else seen
    for value in list(getattr(holder, "__dict__", {}).values()):
        value = value.value if isinstance(value, Portable) else value
        value = value.values() if isinstance(value, Mapping) else value
        is_many = isinstance(value, list | tuple | type({}.values()))
        for item in value if is_many else [value]:
            if not isinstance(item, Dataset):
                break  # It may be a list of a million samples.
            if id(item) not in seen:
                seen.add(id(item))
                yield from [item] if isinstance(item, kind) else held(item, kind, seen)


def warn_if_misread(dataset: object, *, has_epoch: bool, lengths_vary: bool) -> bool:
    """Warn if a foreign dataset that is now reading ``dataset`` will get it wrong.

    ``dataset`` varies by epoch, and ``has_epoch`` says whether its ``set_epoch`` was
    ever called. A dataset has no link to the wrappers around it, so they are found on
    the call stack. Returns whether it warned.
    """
    callers = (f.f_locals.get("self") for f, _ in traceback.walk_stack(sys._getframe()))
    datasets = [caller for caller in callers if isinstance(caller, Dataset)]
    holders = [holder for holder in datasets if not hasattr(holder, "traits")]
    copiers = [holder for holder in holders if _SIZE_COPIES & vars(holder).keys()]
    if not holders:
        return False
    # If the outermost dataset allows it, fairseq reuses the first epoch's batches.
    reuses_batches = holders[-1] is datasets[-1] and getattr(
        holders[-1], "can_reuse_epoch_itr_across_epochs", False
    )
    if not has_epoch:
        holder = holders[-1]
        fault = "does not pass the epoch on: every epoch will have the same samples"
    elif lengths_vary and (copiers or reuses_batches):
        holder = copiers[0] if copiers else holders[-1]
        fault = "keeps one epoch's sizes: batches made by them can exceed --max-tokens"
    else:
        return False
    message = "%s is new in each epoch, but the %s around it %s. %s"
    logger.warning(
        message, type(dataset).__name__, type(holder).__name__, fault, ADVICE
    )
    return True
