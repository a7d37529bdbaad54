"""Noticing that one of our datasets lies inside a dataset of another kind."""

import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset

from fairseq_ext.samples.portable import Portable

logger = logging.getLogger(__name__)

_COPIES = {"sizes", "_sizes", "src_sizes", "sort_order"}
ADVICE = (
    "Put ours outermost: mix whole datasets, as in ConcatDataset([pairs, more_pairs]), "
    "or join columns with ZipDataset and give them a collator"
)


def held(holder: Any, kind: type, seen: set[int] | None = None) -> Iterator[Any]:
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


def warn_if_misread(dataset: Any, was_told_epoch: bool) -> bool:
    """Log what a foreign dataset that is now reading ``dataset`` will get wrong.

    fairseq's wrappers take a dataset without telling it, so the call stack is the
    only place where they can be found. Returns whether there was anything to say.
    """
    callers = (f.f_locals.get("self") for f, _ in traceback.walk_stack(sys._getframe()))
    datasets = [caller for caller in callers if isinstance(caller, Dataset)]
    holders = [holder for holder in datasets if not hasattr(holder, "traits")]
    copiers = [holder for holder in holders if _COPIES & vars(holder).keys()]
    # fairseq's workers hear of an epoch only if the outermost dataset refuses reuse.
    is_reused = getattr(datasets[-1], "can_reuse_epoch_itr_across_epochs", False)
    if holders and (not was_told_epoch or (is_reused and datasets[-1] is holders[-1])):
        holder = holders[-1]
        fault = "does not pass the epoch on: every epoch will have the same samples"
    elif copiers and dataset.traits.lengths_vary:
        holder = copiers[0]
        fault = "keeps one epoch's sizes: batches cut by them can exceed --max-tokens"
    else:
        return False
    message = "%s is new in each epoch, but the %s around it %s. %s"
    logger.warning(
        message, type(dataset).__name__, type(holder).__name__, fault, ADVICE
    )
    return True
