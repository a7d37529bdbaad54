"""One of our datasets inside someone else's, which may read it wrongly."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset

from fairseq_ext.samples.portable import Portable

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


def check_holders(dataset: Any, *, lengths_vary: bool) -> None:
    """Raise if a foreign dataset that is now reading ``dataset`` will get it wrong.

    ``dataset`` varies by epoch. It has no link to the wrappers around it, so they are
    found on the call stack. One that is still being made is judged on a later read.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    callers = (f.f_locals.get("self") for f in frames if f.f_code.co_name != "__init__")
    datasets = [caller for caller in callers if isinstance(caller, Dataset)]
    holders = [holder for holder in datasets if not hasattr(holder, "traits")]
    if not holders or not hasattr(datasets[-1], "set_epoch"):
        return  # In a loop of their own, users set the epoch themselves.
    outermost = datasets[-1]
    if "epoch" not in vars(dataset):
        outermost.set_epoch(getattr(outermost, "epoch", None) or 1)
    copiers = [holder for holder in holders if _SIZE_COPIES & vars(holder).keys()]
    # If the outermost dataset allows it, fairseq reuses the first epoch's batches.
    reuses_batches = getattr(outermost, "can_reuse_epoch_itr_across_epochs", False)
    if "epoch" not in vars(dataset):
        holder = holders[-1]
        fault = "does not pass the epoch on: every epoch would have the same samples"
    elif lengths_vary and outermost is holders[-1] and (copiers or reuses_batches):
        holder = copiers[0] if copiers else outermost
        fault = "keeps one epoch's sizes: its batches could exceed --max-tokens"
    else:
        return
    raise ValueError(
        f"{type(dataset).__name__} is new in each epoch, but the "
        f"{type(holder).__name__} around it {fault}. {ADVICE}"
    )
